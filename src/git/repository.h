#pragma once

// A repository on the host, worked on through the host's own `git`.

#include <sys/types.h>

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/fields.h"
#include "base/result.h"

namespace hermitfs::git {

// An object's name, in hexadecimal.
using Id = std::string;
using Ids = std::vector<Id>;

inline constexpr std::string_view kBranchPrefix = "refs/heads/";

struct TreeEntry {
  static constexpr uint32_t kSubmodule = 0160000;

  uint32_t mode = 0;  // 0 in a diff, for a path that was deleted
  Id id;
  std::string path;
};

struct Commit {
  Id id;
  Id tree;
  Ids parents;
  std::string rest;  // the other headers and the message

  // The text of the same commit on another tree and parents. A signature would not fit, and goes.
  std::string rewritten(const Id& new_tree, const Ids& new_parents) const;
};

struct Head {
  std::string branch;  // "refs/heads/main"; empty if it is detached
  Id commit;           // empty if it is unborn
  HERMITFS_FIELDS(branch, commit)
  bool operator==(const Head&) const = default;
};

struct GitCall {
  std::string input;  // for stdin, unless there is an `input_fd`
  int input_fd = -1;
  int output_fd = -1;  // for stdout, in place of the result
  std::string index;   // another index file than the repository's
};

// Git runs without hooks, fsmonitor, replace refs or any network, so a partial clone fetches
// nothing. Every call ends early in an InterruptScope.
struct Repository {
  std::string git_dir;    // if empty, git looks for it from `folder`
  std::string folder;     // where git runs; with `git_dir`, the top of the work tree
  mode_t umask = 077;     // for git's new files, since the daemon's own is 0
  bool isolated = false;  // from the user's and the system's configuration

  // Git's stdout. The error for an exit status other than 0 is EIO, with git's own words.
  Result<std::string> run(const std::vector<std::string>& arguments,
                          const GitCall& call = {}) const;
  // Likewise, without the last newline.
  Result<std::string> line(const std::vector<std::string>& arguments,
                           const GitCall& call = {}) const;
  // `git rev-list`, with `revisions` such as "ID" and "^ID" on its stdin.
  Result<Ids> rev_list(const std::vector<std::string>& options, const Ids& revisions) const;

  Result<Head> head() const;
  // For each name, such as "HEAD^{tree}", the object's id; empty if there is none of `type`, or
  // none at all.
  Result<Ids> resolve(const std::vector<std::string>& names, std::string_view type = {}) const;
  // Those of `ids` that the repository has.
  Result<std::set<Id>> existing(const Ids& ids) const;
  bool is_ancestor(const Id& ancestor, const Id& commit) const;
  Result<std::vector<Commit>> read_commits(const Ids& ids) const;
  Result<Id> write_object(const std::string& type, std::string text) const;
  Result<Id> empty_tree() const { return line({"hash-object", "-t", "tree", "--stdin"}); }

  // All that is not a folder, at any depth.
  Result<std::vector<TreeEntry>> list_files(const Id& tree) const;
  // The new side of what differs within each pair of trees, folders included.
  Result<std::vector<TreeEntry>> diff_trees(const std::vector<std::pair<Id, Id>>& pairs) const;
};

// A folder in the work tree of a repository.
struct Workspace {
  // Nothing if there is no repository, no git to read it, or if the repository ignores `path`.
  static Result<std::optional<Workspace>> find(const std::string& path, mode_t umask);

  // The same repository, with git running in the workspace, so that paths are relative to that.
  Repository from_inside() const { return {.folder = path, .umask = repository.umask}; }

  Repository repository;
  std::string path;
  std::string prefix;      // from the top of the work tree: empty, or "web/app/"
  std::string common_dir;  // differs from git_dir in a linked work tree
  std::string object_format;
};

bool is_id(std::string_view text);
// HEAD, or a name below refs/ that git would accept.
bool is_ref_name(std::string_view name);
// "main" for "refs/heads/main". It is printable.
std::string short_name(std::string_view ref);

template <class Range>
std::string join_records(const Range& parts, char terminator = '\n') {
  std::string text;
  for (const auto& part : parts) (text += part) += terminator;
  return text;
}

}  // namespace hermitfs::git
