#include "overlay/overlay_file.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "base/io.h"
#include "policy/rules.h"

namespace hermitfs::overlay {

void OverlayFiles::Shared::follow(Side side, std::unique_ptr<File> heir) {
  const Lock lock(mutex);
  std::swap(copy, heir);
  side_of_copy = side;
  ++moves;
}

class OverlayFiles::Handle final : public File {
 public:
  Handle(OverlayFiles& files, const FileId& id, Side side, std::unique_ptr<File> opened)
      : files_(files), id_(id), side_(side), opened_(std::move(opened)), shared_(files.share(id)) {
    const Lock lock(shared_->mutex);
    moves_ = shared_->moves;
  }

  Result<Attr> stat() override {
    const Gate gate(shared_->gate);
    return as_shown(TRY(real().stat()));
  }
  Result<Attr> change(const AttrChange& change) override {
    Attr attr;
    const auto apply = [&]() -> Status {
      attr = as_shown(TRY(real().change(change)));
      return {};
    };
    if (change.size) {
      TRY(writing(apply));
    } else {
      const Gate gate(shared_->gate);
      TRY(apply());
    }
    return attr;
  }
  Result<Xattrs> xattrs() override { return pass(&File::xattrs); }
  Result<std::string> read(uint64_t offset, size_t size) override {
    return pass(&File::read, offset, size);
  }
  Status write(uint64_t offset, std::string_view data) override {
    return writing([&] { return real().write(offset, data); });
  }
  Status append(std::string_view data) override {
    return writing([&] { return real().append(data); });
  }
  Status allocate(int mode, uint64_t offset, uint64_t length) override {
    return writing([&] { return real().allocate(mode, offset, length); });
  }
  Result<uint64_t> seek(uint64_t offset, int whence) override {
    return pass(&File::seek, offset, whence);
  }
  Status flush() override { return pass(&File::flush); }
  Status sync() override { return pass(&File::sync); }

  int descriptor() const override {
    const Lock lock(shared_->mutex);
    UniqueFd& target = shared_->lock_target;
    if (!target) {
      const int stored = real().descriptor();
      target = UniqueFd(stored < 0 ? ::memfd_create("locks", MFD_CLOEXEC)
                                   : ::open(proc_path(stored).c_str(), O_PATH | O_CLOEXEC));
      shared_->moves_at_first_lock = shared_->moves;
    }
    if (side_ != Side::kSandbox && moves_ == shared_->moves_at_first_lock)
      return opened_->descriptor();
    // flock(2) tells handles apart by their open file descriptions.
    for (const int access : {O_RDWR, O_RDONLY})
      if (!for_locks_)
        for_locks_ = UniqueFd(::open(proc_path(target.get()).c_str(), access | O_CLOEXEC));
    return for_locks_.get();
  }

 private:
  using Gate = std::shared_lock<std::shared_mutex>;

  bool has_followed() const {
    return shared_->copy && (moves_ != shared_->moves || side_ != shared_->side_of_copy);
  }
  File& real() const { return has_followed() ? *shared_->copy : *opened_; }

  template <class Value, class... Arguments>
  Result<Value> pass(Result<Value> (File::*call)(Arguments...), Arguments... arguments) {
    const Gate gate(shared_->gate);
    return (real().*call)(arguments...);
  }

  Status writing(const Write& write) {
    return files_.run_write(id_, [&] {
      const Gate gate(shared_->gate);
      Status written = write();
      shared_->is_written = true;
      return written;
    });
  }

  Attr as_shown(Attr attr) const {
    attr.id = files_.identities_.shown({has_followed() ? shared_->side_of_copy : side_, attr.id});
    attr.watched = false;
    return attr;
  }

  OverlayFiles& files_;
  const FileId id_;
  const Side side_;
  const std::unique_ptr<File> opened_;
  const std::shared_ptr<Shared> shared_;
  int moves_ = 0;               // the file's, when this was opened
  mutable UniqueFd for_locks_;  // guarded by the mutex of `shared_`
};

Result<std::unique_ptr<File>> OverlayFiles::wrap(Side side, std::unique_ptr<File> file,
                                                 const RelPath& path, int flags) {
  const FileId id = identities_.shown({side, TRY(file->stat()).id});
  auto handle = std::make_unique<Handle>(*this, id, side, std::move(file));
  const bool writes = (flags & O_ACCMODE) != O_RDONLY;
  if (writes) share(id)->has_writer = true;
  if ((flags & O_TRUNC) != 0) share(id)->is_written = true;
  const Lock lock(mutex_);
  if (writes || !paths_.contains(id)) paths_[id] = path;
  return handle;
}

Status OverlayFiles::run_write(const FileId& id, const Write& write) {
  Lock lock(mutex_);
  const RelPath& known = paths_.at(id);
  const auto rules = known.name() == kGitIgnoreName ? std::optional(known) : std::nullopt;
  lock.unlock();
  return rules ? around_rules_(*rules, write) : write();
}

std::set<RelPath> OverlayFiles::open_within(const RelPath& folder) {
  const Lock lock(mutex_);
  std::set<RelPath> paths;
  for (const auto& [id, path] : paths_)
    if (folder.contains(path)) paths.insert(path);
  return paths;
}

void OverlayFiles::renamed(const RelPath& from, const RelPath& to) {
  const Lock lock(mutex_);
  for (auto& [id, path] : paths_)
    if (from.contains(path)) path = path.moved(from, to).value_or(path);
}

std::shared_ptr<OverlayFiles::Shared> OverlayFiles::share(const FileId& id) {
  const Lock lock(mutex_);
  std::weak_ptr<Shared>& known = files_[id];
  if (auto shared = known.lock()) return shared;
  const auto close = [this, id](Shared* shared) {
    const std::unique_ptr<Shared> closing(shared);  // goes after the lock
    const Lock close_lock(mutex_);
    if (const auto entry = files_.find(id); entry != files_.end() && entry->second.expired()) {
      files_.erase(entry);
      paths_.erase(id);
    }
  };
  std::shared_ptr<Shared> shared(new Shared, close);
  known = shared;
  return shared;
}

void OverlayFiles::keep_while_open(const FileId& id, std::shared_ptr<void> something) {
  const std::shared_ptr<Shared> shared = share(id);
  const Lock lock(shared->mutex);
  std::swap(shared->kept, something);
}

bool OverlayFiles::is_open(const FileId& id) {
  const Lock lock(mutex_);
  return files_.contains(id);
}

}  // namespace hermitfs::overlay
