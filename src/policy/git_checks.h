#pragma once

// Checks of the files in a sandbox's repository that steer the host's git. They touch no Tree.

#include <functional>
#include <string>
#include <string_view>
#include <variant>

#include "base/rel_path.h"
#include "policy/hidden_settings.h"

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
  kSubfolder,        // objects, info, hooks: as a symlink, it would lead git to unchecked files
  kMercurialConfig,  // .hg/hgrc, .hg/hgrc-not-shared
  kJujutsuConfig,    // .jj/repo/config.toml, .jj/workspace-config.toml
  kSharedStore,      // .hg/sharedpath, and .jj/repo as a file: each points to another repository
  kGitTarget,        // .jj/repo/store/git_target, which points to git's metadata
};

bool is_config_role(GitRole role);
// The role in Mercurial's or Jujutsu's metadata. These know their folders by name, not by shape.
GitRole other_tools_role(const RelPath& path);

GitRole git_role(const RelPath& path, const GitGuardOptions& options);

// Whether opening a file of this name may be checked. FUSE opens by inode, so such a name needs an
// inode of its own, even if it is a hard link of another name.
bool is_checked_git_name(std::string_view name);

// The text to serve for a config or a pointer file, or why it is refused. A config's settings that
// only name programs are hidden. A pointer must stay inside the mount, and an absolute path in the
// sandbox is rewritten to the mount's. Each folder that an alternates file names must pass
// `is_metadata`.
std::variant<ServedConfig, GitRefusal> check_git_file(
    const RelPath& path, std::string text, const GitGuardOptions& options,
    const std::function<bool(const RelPath&)>& is_metadata);

}  // namespace hermitfs
