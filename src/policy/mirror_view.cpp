#include "policy/mirror_view.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <cstdio>
#include <functional>

#include "base/mutex.h"
#include "policy/mirror_policy.h"
#include "policy/workspace_rules.h"
#include "tree/workspace_events.h"

namespace hermitfs {
namespace {

// A descriptor that is open only for reading can still change its file's mode and times.
class MirrorReadHandle final : public File {
 public:
  MirrorReadHandle(std::unique_ptr<File> real, std::function<Status()> may_change)
      : real_(std::move(real)), may_change_(std::move(may_change)) {}

  Result<Attr> change(const AttrChange& change) override {
    TRY(may_change_());
    return real_->change(change);
  }

  Result<Attr> stat() override { return real_->stat(); }
  Result<Xattrs> xattrs() override { return real_->xattrs(); }
  Result<std::string> read(uint64_t offset, size_t size) override {
    return real_->read(offset, size);
  }
  Status write(uint64_t, std::string_view) override { return os_error("write", EBADF); }
  Status append(std::string_view) override { return os_error("write", EBADF); }
  Status allocate(int, uint64_t, uint64_t) override { return os_error("fallocate", EBADF); }
  Result<uint64_t> seek(uint64_t offset, int whence) override {
    return real_->seek(offset, whence);
  }
  Status flush() override { return real_->flush(); }
  Status sync() override { return real_->sync(); }
  int descriptor() const override { return real_->descriptor(); }

 private:
  const std::unique_ptr<File> real_;
  const std::function<Status()> may_change_;
};

class MirrorView final : public Tree {
 public:
  MirrorView(std::shared_ptr<PinnedTree> workspace, bool root_is_home)
      : workspace_(std::move(workspace)), rules_(workspace_->root_path(), root_is_home) {}

  // The root answers whatever the rules do, so that the mount can always be found and unmounted.
  Result<Attr> stat(const RelPath& path) override {
    return path.is_root() ? workspace_->stat(path) : TRY(read_policy()).find(path);
  }

  Result<std::vector<Entry>> list(const RelPath& folder) override {
    return TRY(read_policy()).list(folder);
  }

  Result<std::unique_ptr<File>> open(const RelPath& path, const OpenOptions& options) override {
    if ((options.flags & (O_ACCMODE | O_CREAT | O_TRUNC)) == O_RDONLY)
      return open_to_read(path, options);
    const Lock lock(change_mutex_);
    const MirrorPolicy policy = TRY(write_policy());
    if ((options.flags & O_CREAT) != 0)
      TRY(policy.may_put(path, S_IFREG));
    else
      TRY(policy.may_change(path));
    return workspace_->open(path, options);
  }

  Status make(const RelPath& path, uint32_t mode) override {
    const Lock lock(change_mutex_);
    TRY(TRY(write_policy()).may_put(path, mode));
    return workspace_->make(path, mode);
  }

  Status symlink(const RelPath& path, const std::string& target) override {
    const Lock lock(change_mutex_);
    const MirrorPolicy policy = TRY(write_policy());
    TRY(policy.may_put(path, S_IFLNK));
    TRY(policy.may_link(path, target));
    return workspace_->symlink(path, target);
  }

  Status link(const RelPath& existing, const RelPath& path) override {
    const Lock lock(change_mutex_);
    TRY(TRY(write_policy()).may_move(existing, path));
    return workspace_->link(existing, path);
  }

  Status unlink(const RelPath& path) override {
    const Lock lock(change_mutex_);
    TRY(TRY(write_policy()).may_change(path));
    return workspace_->unlink(path);
  }

  Status rmdir(const RelPath& path) override {
    const Lock lock(change_mutex_);
    TRY(TRY(write_policy()).may_change(path));
    return workspace_->rmdir(path);
  }

  Status rename(const RelPath& from, const RelPath& to, unsigned flags) override {
    const Lock lock(change_mutex_);
    const MirrorPolicy policy = TRY(write_policy());
    TRY(policy.may_move(from, to));
    if ((flags & RENAME_EXCHANGE) != 0) TRY(policy.may_move(to, from));
    return workspace_->rename(from, to, flags);
  }

  Status change(const RelPath& path, const AttrChange& change) override {
    const Lock lock(change_mutex_);
    TRY(TRY(write_policy()).may_change(path));
    return workspace_->change(path, change);
  }

  Result<Xattrs> xattrs(const RelPath& path) override {
    TRY(stat(path));
    return workspace_->xattrs(path);
  }

  void inherit(const RelPath& heir, const RelPath& predecessor, bool user_xattrs) override {
    const Lock lock(change_mutex_);
    const auto policy = write_policy();
    if (policy && policy->may_change(heir) && policy->shows(predecessor, S_IFREG))
      workspace_->inherit(heir, predecessor, user_xattrs);
  }

  Status sync_folder(const RelPath& folder) override {
    TRY(stat(folder));
    return workspace_->sync_folder(folder);
  }

  Result<Space> space() override { return workspace_->space(); }
  EventSource* events() override { return events_.get(); }

 private:
  Result<MirrorPolicy> read_policy() { return policy_for(rules_.current_for_reading()); }
  Result<MirrorPolicy> write_policy() { return policy_for(rules_.current()); }

  // Without its rules the view shows nothing, rather than what they might have hidden.
  Result<MirrorPolicy> policy_for(Result<Rules> rules) {
    const bool was_broken = rules_broken_.exchange(!rules);
    if (rules) return MirrorPolicy(*workspace_, std::move(*rules));
    if (!was_broken)
      spdlog::error("the mount is closed until this is mended: {}", rules.error().message);
    return Error{EACCES, rules.error().message};
  }

  Result<std::unique_ptr<File>> open_to_read(const RelPath& path, const OpenOptions& options) {
    if (!TRY(read_policy()).shows(path, S_IFREG)) return os_error("open", ENOENT);
    // ENOENT is no refusal: the file was moved or removed, which the mount denies a read-only one.
    const auto may_change = [this, path]() -> Status {
      const auto allowed = TRY(write_policy()).may_change(path);
      return allowed.code() == EACCES ? Status(allowed.error()) : Status();
    };
    return std::make_unique<MirrorReadHandle>(TRY(workspace_->open(path, options)), may_change);
  }

  const std::shared_ptr<PinnedTree> workspace_;
  WorkspaceRules rules_;
  std::atomic<bool> rules_broken_ = false;
  // Held from a check to its change, so that two calls cannot each pass and together build a
  // repository. Sync and the host's own programs change the workspace without it.
  Mutex change_mutex_;
  const std::unique_ptr<EventSource> events_ =
      make_workspace_events(workspace_, [this](const RelPath& path, bool is_folder) {
        const auto policy = read_policy();
        return policy && policy->shows(path, is_folder ? S_IFDIR : S_IFREG);
      });
};

}  // namespace

Result<std::unique_ptr<Tree>> make_mirror_view(std::shared_ptr<PinnedTree> workspace,
                                               bool root_is_home) {
  TRY(WorkspaceRules(workspace->root_path(), root_is_home).current());
  return std::make_unique<MirrorView>(std::move(workspace), root_is_home);
}

}  // namespace hermitfs
