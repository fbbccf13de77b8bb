#include "overlay/overlay_file.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "base/io.h"

namespace hermitfs::overlay {
namespace {

class OverlayFile final : public File {
 public:
  OverlayFile(Identities& identities, Side side, std::unique_ptr<File> opened,
              std::shared_ptr<OverlayFiles::Shared> shared,
              OverlayFiles::Writer::Around around_write)
      : identities_(identities),
        side_(side),
        opened_(std::move(opened)),
        shared_(std::move(shared)),
        around_write_(std::move(around_write)) {}

  Result<Attr> stat() override {
    const Gate gate(shared_->gate);
    return as_shown(TRY(real().stat()));
  }
  Result<Attr> change(const AttrChange& change) override {
    const Gate gate(shared_->gate);
    return as_shown(TRY(real().change(change)));
  }
  Result<Xattrs> xattrs() override { return pass(&File::xattrs); }
  Result<std::string> read(uint64_t offset, size_t size) override {
    return pass(&File::read, offset, size);
  }
  Status write(uint64_t offset, std::string_view data) override {
    return writing([&] { return pass(&File::write, offset, data); });
  }
  Status append(std::string_view data) override {
    return writing([&] { return pass(&File::append, data); });
  }
  Status allocate(int mode, uint64_t offset, uint64_t length) override {
    return pass(&File::allocate, mode, offset, length);
  }
  Result<uint64_t> seek(uint64_t offset, int whence) override {
    return pass(&File::seek, offset, whence);
  }
  Status flush() override { return pass(&File::flush); }
  Status sync() override { return pass(&File::sync); }

  int descriptor() const override {
    if (side_ != Side::kSandbox) return opened_->descriptor();
    const Lock lock(shared_->mutex);
    UniqueFd& target = shared_->lock_target;
    if (!target) target = UniqueFd(::memfd_create("locks", MFD_CLOEXEC));
    // flock(2) tells handles apart by their open file descriptions.
    if (!for_locks_)
      for_locks_ = UniqueFd(::open(proc_path(target.get()).c_str(), O_RDWR | O_CLOEXEC));
    return for_locks_.get();
  }

 private:
  using Gate = std::shared_lock<std::shared_mutex>;

  File& real() const { return shared_->copy ? *shared_->copy : *opened_; }

  template <class Value, class... Arguments>
  Result<Value> pass(Result<Value> (File::*call)(Arguments...), Arguments... arguments) {
    const Gate gate(shared_->gate);
    return (real().*call)(arguments...);
  }

  template <class Write>
  Status writing(const Write& write) {
    return around_write_ ? around_write_(write) : write();
  }

  Attr as_shown(Attr attr) const {
    attr.id = identities_.shown({shared_->copy ? shared_->side_of_copy : side_, attr.id});
    attr.watched = false;
    return attr;
  }

  Identities& identities_;
  const Side side_;
  const std::unique_ptr<File> opened_;
  const std::shared_ptr<OverlayFiles::Shared> shared_;
  const OverlayFiles::Writer::Around around_write_;
  mutable UniqueFd for_locks_;  // guarded by the mutex of `shared_`
};

}  // namespace

Result<std::unique_ptr<File>> OverlayFiles::wrap(Side side, std::unique_ptr<File> file,
                                                 std::optional<Writer> writer) {
  const FileId id = identities_.shown({side, TRY(file->stat()).id});
  auto wrapped = std::make_unique<OverlayFile>(identities_, side, std::move(file), share(id),
                                               writer ? std::move(writer->around) : nullptr);
  if (!writer) return wrapped;
  const Lock lock(mutex_);
  written_[id] = std::move(writer->path);
  return wrapped;
}

std::vector<RelPath> OverlayFiles::written_within(const RelPath& folder) {
  const Lock lock(mutex_);
  std::vector<RelPath> paths;
  for (const auto& [id, path] : written_)
    if (folder.contains(path)) paths.push_back(path);
  return paths;
}

void OverlayFiles::renamed(const RelPath& from, const RelPath& to) {
  const Lock lock(mutex_);
  for (auto& [id, path] : written_)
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
      written_.erase(id);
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
