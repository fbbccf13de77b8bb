#include "remote_helper.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <filesystem>
#include <iostream>
#include <map>
#include <set>

#include "base/text.h"
#include "command.h"
#include "console.h"
#include "daemon/mount_client.h"
#include "git/inbound.h"
#include "git/kept_commits.h"

namespace hermitfs {
namespace {

class RemoteHelper {
 public:
  Status run(const std::string& address) {
    if (const char* git_dir = std::getenv("GIT_DIR")) {
      std::error_code missing;
      caller_.git_dir = std::filesystem::canonical(git_dir, missing);
    }
    ::umask(caller_.umask = ::umask(0));
    if (git::is_kept_commits(address))
      kept_.emplace(TRY(git::Store::open(std::filesystem::absolute(address))));
    else
      mount_ = TRY(find_mount(address));

    for (std::string line; std::getline(std::cin, line) && !line.empty();) {
      TRY(answer(line));
      std::fflush(stdout);
    }
    return {};
  }

 private:
  Status answer(const std::string& line) {
    if (line == "capabilities")
      return fmt::print("fetch\npush\noption\nobject-format\n\n"), Status();
    if (line.starts_with("option ")) return fmt::print("{}\n", set_option(line)), Status();
    if (line.starts_with("list")) return list(line == "list for-push");
    if (line.starts_with("fetch ")) return fetch(read_batch(line));
    if (line.starts_with("push ")) return push(read_batch(line));
    return Error{EPROTO, "git has asked for something unknown: " + printable(line)};
  }

  const char* set_option(const std::string& line) {
    if (line.starts_with("option dry-run ")) return dry_run_ = line.ends_with("true"), "ok";
    if (line.starts_with("option object-format")) return names_format_ = true, "ok";
    // --force-with-lease, as "option cas NAME:ID". Git has compared the id with the listed one.
    if (constexpr std::string_view kLease = "option cas "; line.starts_with(kLease))
      return leased_.insert(line.substr(kLease.size(), line.find(':') - kLease.size())), "ok";
    return "unsupported";
  }

  // A batch ends with an empty line. Returns what follows each line's first word.
  std::vector<std::string> read_batch(std::string line) {
    std::vector<std::string> batch;
    do batch.push_back(line.substr(line.find(' ') + 1));
    while (std::getline(std::cin, line) && !line.empty());
    return batch;
  }

  Status list(bool for_push) {
    if (kept_ && for_push) return Error{EROFS, "that sandbox is gone, and takes no commits"};
    const GitRefs found =
        TRY(kept_ ? git::offer_refs(*kept_, kept_->tips, &caller_)
                  : mount_.call(ctl::ListGitRefs{caller_.git_dir, for_push}, console_));
    if (names_format_ && !found.refs.empty())
      fmt::print(":object-format {}\n", found.refs.front().id.size() == 40 ? "sha1" : "sha256");
    for (const auto& [name, id] : found.refs) {
      listed_[name] = id;
      if (name == "HEAD" && for_push) continue;
      fmt::print("{} {}\n", name == "HEAD" && !found.branch.empty() ? '@' + found.branch : id,
                 name);
    }
    fmt::print("\n");
    return {};
  }

  Status fetch(const std::vector<std::string>& batch) {
    ctl::FetchGitRefs request{caller_.git_dir};
    for (const std::string& line : batch) request.refs.push_back(GitRef::parse(line));
    TRY(kept_ ? git::copy_offered(*kept_, caller_, request.refs) : mount_.call(request, console_));
    fmt::print("\n");
    return {};
  }

  // Lines of "[+]SOURCE:DESTINATION".
  Status push(const std::vector<std::string>& batch) {
    for (const std::string& line : batch) {
      const size_t start = line.starts_with('+') ? 1 : 0;
      const size_t colon = line.rfind(':');
      const std::string name = line.substr(colon + 1);
      const ctl::PushGitRef request{
          caller_.git_dir, line.substr(start, colon - start), {name, listed_[name]}};
      const bool loses_commits = !request.source.empty() && !request.listed.id.empty() &&
                                 !caller_.is_ancestor(request.listed.id, request.source);
      Status pushed;
      if (loses_commits && start == 0 && !leased_.contains(name))
        pushed = Error{EEXIST, "fetch first"};  // git knows these words, and adds its advice
      else if (!dry_run_)
        pushed = mount_.call(request, console_);
      if (pushed)
        fmt::print("ok {}\n", name);
      else
        fmt::print("error {} {}\n", name, printable(pushed.error().message));
    }
    fmt::print("\n");
    return {};
  }

  git::Repository caller_;
  MountClient mount_;
  std::optional<git::Store> kept_;  // in place of the mount
  Console console_;
  std::map<std::string, git::Id> listed_;
  std::set<std::string> leased_;
  bool dry_run_ = false;
  bool names_format_ = false;
};

}  // namespace

int run_remote_helper(const std::vector<std::string>& arguments) {
  if (arguments.size() != 2) {
    print_error("git runs this program itself, as in: git fetch hermitfs::MOUNTPOINT BRANCH");
    return kExitUsage;
  }
  const Status served = RemoteHelper().run(arguments[1]);
  if (!served) print_error(served.error().message);
  return served ? 0 : kExitFailure;
}

}  // namespace hermitfs
