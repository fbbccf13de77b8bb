#pragma once

// What the host's git may be shown of a sandbox's repository. These functions touch no Tree.

#include <functional>
#include <string>
#include <string_view>
#include <variant>

#include "base/rel_path.h"

namespace hermitfs {

struct GitGuardOptions {
  std::string root_path;    // in the sandbox, after realpath
  std::string mountpoint;   // on the host, after realpath
  bool executable = false;  // mounted with -o exec, so that git could run hooks
};

struct GitRefusal {
  RelPath path;
  std::string key;  // of the config, as `git config` spells it; empty if no key is to blame
  std::string why;  // a sentence, which names the key; both are printable
};

// What a path is to git, going by its names alone.
enum class GitRole {
  kNone,
  kConfig,      // config, config.worktree
  kGitFile,     // .git, which as a file points to the repository
  kCommonDir,   // points from a work tree's folder to the repository
  kBackLink,    // gitdir, which points the other way
  kAlternates,  // objects/info/alternates, which points to more objects
  kHook,
  kWay,  // objects, info, hooks: as a symlink, it would lead git to files that nobody checks
};

GitRole git_role(const RelPath& path, const GitGuardOptions& options);

// True for the names whose opening may be checked. An open names a node, not a path, so the kernel
// must reach such a file by that very name, even if it is a hard link of another.
bool is_checked_git_name(std::string_view name);

// The text to serve for a config or a pointer, or why there is none. A pointer must stay inside the
// mount; one that holds an absolute path of the sandbox is shown with the mount's in its place.
// `is_metadata` is asked about the folders that alternates name.
std::variant<std::string, GitRefusal> check_git_file(
    const RelPath& path, std::string text, const GitGuardOptions& options,
    const std::function<bool(const RelPath&)>& is_metadata);

}  // namespace hermitfs
