#include "git/kept_commits.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>

#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "git/bridge.h"
#include "git/inbound.h"
#include "tree/tree_walk.h"

namespace hermitfs::git {
namespace {

// False in any doubt, since the host's repository may be gone too.
bool host_has_all(const Store& store, const Tips& tips) {
  if (tips.ids.empty()) return true;
  const auto workspace = Workspace::find(store.state.workspace, 077);
  if (!workspace || !*workspace) return false;
  const auto waiting = refs_not_home(store, (*workspace)->repository, tips);
  return waiting && waiting->empty();
}

}  // namespace

bool is_repository_at_home(Link& link, const std::string& state_folder) {
  const std::string path = Store::path_in(state_folder);
  if (const Result<Store> store = Store::peek(path); !store || !store->state.built) return false;
  const Result<GitRefs> refs = link.call(msg::ReadGitRefs{});
  Result<Store> store = Store::open(path);
  if (!refs || !refs->exists || !store) return false;
  const Tips tips = Tips::checked(*refs);
  // Without the refs that it was made with, it may be another repository, which keeps them
  // elsewhere.
  const bool is_readable = !tips.ids.empty() || tips == store->tips;
  if (is_readable && host_has_all(*store, tips)) return true;
  if (tips == store->tips) return false;
  if (const Status kept = SandboxRepository(link, *store).fetch(kMaxFetchSize); !kept)
    spdlog::info("the sandbox's commits are saved as files alone: {}", kept.error().message);
  return false;
}

Result<std::string> keep_commits(const std::string& state_folder, const std::string& sandbox_id) {
  const std::string path = Store::path_in(state_folder);
  if (!path_exists(path)) return std::string();
  const Result<Store> store = Store::open(path);
  if (store.code() == EINTR) return store.error();
  if (store && host_has_all(*store, store->tips)) return std::string();

  std::string kept = unused_path(TRY(state_home("saved")) + '/' + sandbox_id, ".git");
  TRY(check_call(::rename(path.c_str(), kept.c_str()), "cannot keep the sandbox's commits"));
  return kept;
}

Result<bool> has_repository_copy(const std::string& state_folder) {
  const Store store = TRY(Store::peek(Store::path_in(state_folder)));
  return store.state.built || !store.tips.ids.empty();
}

Status copy_for_restore(const std::string& from, const std::string& to) {
  const std::string source = Store::path_in(from);
  const std::string copy = Store::path_in(to);
  if (!TRY(has_repository_copy(from))) return {};
  if (source != copy) {
    const Store held = TRY(Store::open(source));
    TRY(remove_tree(copy));
    std::error_code failure;
    std::filesystem::copy(source, copy, std::filesystem::copy_options::recursive, failure);
    if (failure) return os_error("cannot copy " + printable(source), failure.value());
  }
  Store store = TRY(Store::open(copy));
  store.state.wanted = true;
  return store.save();
}

std::vector<std::string> list_kept_commits() {
  std::vector<std::string> paths;
  if (const Result<std::string> home = state_home_path())
    for (const std::filesystem::path& path : list_folder(*home + "/saved"))
      if (is_kept_commits(path)) paths.push_back(path);
  std::ranges::sort(paths);
  return paths;
}

bool is_kept_commits(const std::string& path) {
  std::error_code missing;
  const std::filesystem::path found = std::filesystem::canonical(path, missing);
  return found.extension() == ".git" &&
         std::filesystem::equivalent(found.parent_path(), state_home_path().value_or({}) + "/saved",
                                     missing);
}

std::string explain_kept_commits(const std::string& path) {
  return printable(fmt::format(
      "The commits that may not have come home are in {}; in your repository, run: git fetch {} "
      "'refs/heads/*:refs/remotes/saved/*' HEAD",
      path, shell_quote("hermitfs::" + path)));
}

}  // namespace hermitfs::git
