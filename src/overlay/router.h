#pragma once

#include <string>
#include <vector>

#include "overlay/sandbox_names.h"
#include "policy/rules.h"
#include "tree/pinned_tree.h"

namespace hermitfs::overlay {

// Decides, for one call on a mirror mount, which paths are the host's. All others are the
// sandbox's. It looks only at the workspace and at what is in memory, and so never waits.
class Router {
 public:
  // kChange also looks on the disk for repositories that sync has yet to report.
  enum class Purpose { kRead, kChange };

  Router(PinnedTree& workspace, const SandboxNames& names, Rules rules, Purpose purpose)
      : workspace_(workspace), names_(names), rules_(std::move(rules)), purpose_(purpose) {}

  // Whether an entry of this path and type is the host's, be it there or not.
  bool crosses(const RelPath& path, uint32_t mode) const;
  bool crosses_as_folder(const RelPath& path) const { return crosses(path, S_IFDIR); }
  // Likewise for a new symlink, which is the sandbox's if it leads to what does not cross.
  bool link_crosses(const RelPath& path, const std::string& target) const;
  // Either of those, by `mode`. `target` is a symlink's.
  bool entry_crosses(const RelPath& path, uint32_t mode, const std::string& target) const {
    return S_ISLNK(mode) ? link_crosses(path, target) : crosses(path, mode);
  }
  // Whether such an entry, if it is new, is made on the host.
  bool starts_on_host(const RelPath& path, uint32_t mode, const std::string& target = {}) const;
  // Whether a file at `path` would mark a folder that crosses as one of dependencies.
  bool marks_dependencies(const RelPath& path) const;
  // Whether it would cross, but for a marker that only the sandbox has in a folder above it.
  bool is_under_sandboxs_marker(const RelPath& path, uint32_t mode) const;
  // Whether the mount shows the sandbox's entry in a folder that crosses, where the host has none.
  bool is_sandboxs(const RelPath& path, uint32_t mode) const;

  // The host's entries that the mount shows. ENOENT for one that it hides.
  Result<Attr> stat(const RelPath& path) const;
  // It sets Attr::watched for each entry that is_steady(), and `*steady` if that goes for all that
  // the folder has on the disk.
  Result<std::vector<Entry>> list(const RelPath& folder, bool* steady = nullptr) const;
  // For an entry that stat() gives: whether it is shown until the rules or SandboxNames change,
  // whatever becomes of git's index and of other entries.
  bool is_steady(const RelPath& path, uint32_t mode) const;

  // Whether an entry that crosses may be made at `path`, in place of what the mount shows there.
  // EACCES if a hidden one is in the way, or if its folder would become a repository.
  Status may_put(const RelPath& path) const;
  // Whether the host's folder can simply be renamed: nothing in it would change sides, and it
  // holds no secret, repository or held file of the host's. Keep `edits` until it is renamed.
  using Edits = std::vector<Rules::SandboxEdit>;
  Result<bool> moves_whole(const RelPath& from, const RelPath& to, Edits& edits) const;
  // Whoever writes to the mount may be the sandbox's agent; see Rules::begin_sandbox_edit().
  Result<Rules::SandboxEdit> begin_edit(const RelPath& path) const {
    return rules_.begin_sandbox_edit(path);
  }

 private:
  Verdict judge(const RelPath& path, uint32_t mode) const;
  bool is_git_folder(const RelPath& folder) const;
  bool is_undecided(const RelPath& path) const;
  bool is_excepted(const RelPath& path) const;
  bool is_side_file_of_hosts(const RelPath& path) const;
  bool is_side_file_of_ignored(const RelPath& path) const;
  bool is_husk(const RelPath& path, const Attr& attr) const;
  Result<bool> entry_moves(const RelPath& from, const Attr& attr, const RelPath& to,
                           Edits& edits) const;

  PinnedTree& workspace_;
  const SandboxNames& names_;
  const Rules rules_;
  const Purpose purpose_;
};

}  // namespace hermitfs::overlay
