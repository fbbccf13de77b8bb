#include "agent/git_refs.h"

#include <fcntl.h>

#include <filesystem>
#include <map>

#include "base/io.h"
#include "base/text.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

using IdsByRef = std::map<std::string, std::string>;

constexpr size_t kMaxPackedRefsSize = 64 << 20;
constexpr size_t kMaxLooseRefSize = 4096;
constexpr int kMaxRefDepth = 32;

// Empty for anything but a regular file, since a FIFO would stop the agent.
std::string read_ref_file(const std::string& path, size_t limit) {
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat found {};
  if (!file || ::fstat(file.get(), &found) != 0 || !S_ISREG(found.st_mode)) return {};
  std::string text = read_all(file.get(), limit).value_or({});
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

void read_loose_refs(const std::string& git_dir, const std::string& name, int depth,
                     IdsByRef& ids) {
  if (name.ends_with(".lock") || depth > kMaxRefDepth) return;
  const std::string path = git_dir + '/' + name;
  if (std::string id = read_ref_file(path, kMaxLooseRefSize); !id.empty()) {
    ids[name] = std::move(id);
    return;
  }
  for (const std::filesystem::path& child : list_folder(path))
    read_loose_refs(git_dir, name + '/' + child.filename().native(), depth + 1, ids);
}

}  // namespace

GitRefs read_git_refs(const std::string& root) {
  const std::string git_dir = root + "/.git";
  if (struct stat found{}; ::lstat(git_dir.c_str(), &found) != 0) return {};

  // Loose refs come first, as in git: `pack-refs` writes the packed ones before it removes those.
  IdsByRef ids;
  for (const char* name : {"refs/heads", "refs/tags", "refs/stash"})
    read_loose_refs(git_dir, name, 0, ids);
  const std::string packed = read_ref_file(git_dir + "/packed-refs", kMaxPackedRefsSize);
  for (std::string_view rest = packed; !rest.empty();)
    if (const GitRef ref = GitRef::parse(take_field(rest, '\n')); GitRef::is_kept(ref.name))
      ids.try_emplace(ref.name, ref.id);

  GitRefs result{.exists = true};
  constexpr std::string_view kSymbolic = "ref: ";
  const std::string head = read_ref_file(git_dir + "/HEAD", kMaxLooseRefSize);
  if (head.starts_with(kSymbolic)) result.branch = head.substr(kSymbolic.size());
  if (const auto born = ids.find(result.branch); born != ids.end())
    ids["HEAD"] = born->second;
  else if (result.branch.empty() && !head.empty())
    ids["HEAD"] = head;

  size_t size = 0;
  for (const auto& [name, id] : ids) {
    if ((size += name.size() + id.size()) > kMaxMessageSize / 2) break;
    result.refs.push_back({name, id});
  }
  return result;
}

}  // namespace hermitfs
