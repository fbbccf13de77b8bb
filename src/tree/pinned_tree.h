#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "base/unique_fd.h"
#include "tree/tree.h"

namespace hermitfs {

class DiskFile;

// The one piece of code that touches a workspace's disk, on either end. The root is resolved once
// and held open. Every call resolves beneath it, and gives ESTALE once the root's path leads
// elsewhere. A symlink in the middle of a path gives ENOTDIR. The process's umask applies.
class PinnedTree final : public Tree {
 public:
  enum class Resolver {
    kOpenat2,  // where the kernel has it; otherwise the walk
    kWalk,
  };

  // Speeds up a short run of calls on many files. While a Burst lives, its thread checks the root
  // and resolves a folder once for consecutive calls on that folder's entries. Those calls all
  // reach the same folder, even if it is moved meanwhile.
  class Burst {
   public:
    explicit Burst(const PinnedTree& tree);
    Burst(const Burst&) = delete;
    Burst& operator=(const Burst&) = delete;
    ~Burst();

   private:
    friend class PinnedTree;
    static thread_local Burst* innermost_;

    const PinnedTree& tree_;
    Burst* const outer_;
    RelPath folder_;
    std::shared_ptr<UniqueFd> folder_fd_;  // null until the first call
  };

  static Result<std::shared_ptr<PinnedTree>> pin(const std::string& root,
                                                 Resolver resolver = Resolver::kOpenat2);

  // The same root, for a user that needs Attr::xattr_digest. That costs each stat one more system
  // call, so other trees leave it 0.
  Result<std::shared_ptr<PinnedTree>> with_xattr_digests() const;

  // After realpath.
  const std::string& root_path() const { return root_path_; }
  const FileId& root_id() const { return root_id_; }
  Status check_root() const;

  Result<Attr> stat(const RelPath& path) override;
  Result<std::vector<Entry>> list(const RelPath& folder) override;
  Result<std::unique_ptr<File>> open(const RelPath& path, const OpenOptions& options) override;
  Status make(const RelPath& path, uint32_t mode) override;
  Status symlink(const RelPath& path, const std::string& target) override;
  Status link(const RelPath& existing, const RelPath& path) override;
  Status unlink(const RelPath& path) override;
  Status rmdir(const RelPath& path) override;
  Status rename(const RelPath& from, const RelPath& to, unsigned flags) override;
  Status change(const RelPath& path, const AttrChange& change) override;
  Result<Xattrs> xattrs(const RelPath& path) override;
  void inherit(const RelPath& heir, const RelPath& predecessor, bool user_xattrs) override;
  Status sync_folder(const RelPath& folder) override;
  Result<Space> space() override;

  // As list(), in the disk's order and without holding the whole folder in memory.
  Status for_each(const RelPath& folder, const std::function<Status(Entry)>& visit) const;
  // As for_each(), without a stat: an entry has only its inode number and type. `visit` also gets
  // the folder's descriptor.
  Status for_each_name(const RelPath& folder, const std::function<Status(int, Entry)>& visit) const;
  // A descriptor for `path`, with open(2)'s flags. With O_PATH it may be a symlink's.
  Result<UniqueFd> open_fd(const RelPath& path, int flags, uint32_t mode = 0) const;
  // The attributes of `name` in the folder `fd`, or of `fd` itself.
  Result<Attr> stat_fd(int fd, const std::string& name = "") const;

 private:
  PinnedTree() = default;
  Burst* burst() const;
  Result<std::shared_ptr<UniqueFd>> open_parent(const RelPath& path) const;
  Result<UniqueFd> resolve(const RelPath& path, int flags, uint32_t mode) const;
  Result<UniqueFd> walk(const RelPath& path, int flags, uint32_t mode) const;
  Result<std::unique_ptr<DiskFile>> open_by_name(const RelPath& path, const OpenOptions& options);
  Status hold(DiskFile& file);
  Result<std::unique_ptr<File>> open_held(const FileId& id, int flags);

  UniqueFd root_;
  std::string root_path_;
  FileId root_id_;
  uint64_t root_device_ = 0;
  bool on_overlay_ = false;
  bool xattr_digests_ = false;
  Resolver resolver_ = Resolver::kWalk;

  Mutex held_mutex_;
  // The files that can be reopened after losing their names. See OpenOptions::held.
  std::map<FileId, std::weak_ptr<const UniqueFd>> held_ GUARDED_BY(held_mutex_);
};

}  // namespace hermitfs
