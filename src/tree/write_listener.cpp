#include "tree/write_listener.h"

#include <fcntl.h>

#include <cstdio>

namespace hermitfs {
namespace {

// Tells the listener of a write at its start and at its end, since a scan may come in between.
class WriteScope {
 public:
  WriteScope(WriteListener& listener, const RelPath& path, bool below = false)
      : listener_(listener), path_(path), below_(below) {
    listener_.on_write(path_, below_);
  }
  WriteScope(const WriteScope&) = delete;
  WriteScope& operator=(const WriteScope&) = delete;
  ~WriteScope() { listener_.on_write(path_, below_); }

 private:
  WriteListener& listener_;
  const RelPath& path_;
  const bool below_;
};

using CallKind = WriteCall::Kind;

// `make` may still fill in `call`.
template <class Make>
auto with_call(WriteListener& listener, WriteCall& call, const Make& make) {
  listener.before_call(call.path);
  auto result = make();
  call.has_failed = !result;
  listener.after_call(call);
  return result;
}

// As with_call(), for a call that changes its path.
template <class Make>
auto with_write(WriteListener& listener, WriteCall call, const Make& make) {
  const WriteScope scope(listener, call.path);
  return with_call(listener, call, make);
}

class ListenedFile final : public File {
 public:
  ListenedFile(std::unique_ptr<File> real, WriteListener& listener, RelPath path)
      : real_(std::move(real)), listener_(listener), path_(std::move(path)) {}
  ~ListenedFile() override { listener_.on_close(*real_); }

  Status write(uint64_t offset, std::string_view data) override {
    return with_write(listener_,
                      {.kind = CallKind::kData,
                       .path = path_,
                       .file = real_.get(),
                       .offset = offset,
                       .data = data},
                      [&] { return real_->write(offset, data); });
  }
  Status append(std::string_view data) override {
    return with_write(listener_,
                      {.kind = CallKind::kData, .path = path_, .file = real_.get(), .data = data},
                      [&] { return real_->append(data); });
  }
  Result<Attr> change(const AttrChange& change) override {
    return with_write(
        listener_,
        {.kind = CallKind::kChange, .path = path_, .file = real_.get(), .change = &change},
        [&] { return real_->change(change); });
  }
  Status allocate(int mode, uint64_t offset, uint64_t length) override {
    return with_write(listener_, {.path = path_, .file = real_.get()},
                      [&] { return real_->allocate(mode, offset, length); });
  }

  Result<Attr> stat() override { return real_->stat(); }
  Result<std::string> read(uint64_t offset, size_t size) override {
    return real_->read(offset, size);
  }
  Result<Xattrs> xattrs() override { return real_->xattrs(); }
  Result<uint64_t> seek(uint64_t offset, int whence) override {
    return real_->seek(offset, whence);
  }
  Status flush() override { return real_->flush(); }
  Status sync() override { return real_->sync(); }
  int descriptor() const override { return real_->descriptor(); }
  bool is_snapshot() const override { return real_->is_snapshot(); }

 private:
  const std::unique_ptr<File> real_;
  WriteListener& listener_;
  const RelPath path_;
};

class ListenedTree final : public Tree {
 public:
  ListenedTree(Tree& real, WriteListener& listener) : real_(real), listener_(listener) {}

  Result<std::unique_ptr<File>> open(const RelPath& path, const OpenOptions& options) override {
    const bool empties = (options.flags & O_TRUNC) != 0;
    if ((empties || (options.flags & O_ACCMODE) != O_RDONLY) && (options.flags & O_EXCL) == 0)
      TRY(listener_.before_loss(path, empties ? Loss::kReplaced : Loss::kPart));
    std::optional<WriteScope> scope;
    if ((options.flags & (O_CREAT | O_TRUNC)) != 0) scope.emplace(listener_, path);
    WriteCall call{.kind = CallKind::kOpen, .path = path, .options = &options};
    const auto open_real = [&] {
      Result<std::unique_ptr<File>> opened = real_.open(path, options);
      if (opened) call.file = opened->get();
      return opened;
    };
    const bool only_reads = !scope && (options.flags & O_ACCMODE) == O_RDONLY;
    std::unique_ptr<File> file =
        TRY(only_reads ? open_real() : with_call(listener_, call, open_real));
    return std::make_unique<ListenedFile>(std::move(file), listener_, path);
  }
  Status make(const RelPath& path, uint32_t mode) override {
    return with_write(listener_, {.path = path}, [&] { return real_.make(path, mode); });
  }
  Status symlink(const RelPath& path, const std::string& target) override {
    return with_write(listener_, {.path = path}, [&] { return real_.symlink(path, target); });
  }
  Status link(const RelPath& existing, const RelPath& path) override {
    return with_write(listener_, {.path = path, .other = &existing},
                      [&] { return real_.link(existing, path); });
  }
  Status unlink(const RelPath& path) override {
    TRY(listener_.before_loss(path, Loss::kAll));
    return with_write(listener_, {.kind = CallKind::kRemove, .path = path},
                      [&] { return real_.unlink(path); });
  }
  Status rmdir(const RelPath& path) override {
    return with_write(listener_, {.path = path}, [&] { return real_.rmdir(path); });
  }
  Status rename(const RelPath& from, const RelPath& to, unsigned flags) override {
    const bool empties = listener_.counts_losses() && real_.stat(from).value_or({}).size == 0;
    if (flags == 0) TRY(listener_.before_loss(to, empties ? Loss::kAll : Loss::kReplaced));
    const WriteScope old_name(listener_, from, true);
    const WriteScope new_name(listener_, to, true);
    const bool swaps = (flags & RENAME_EXCHANGE) != 0;
    WriteCall call{
        .kind = swaps ? CallKind::kOther : CallKind::kRename, .path = from, .other = &to};
    return with_call(listener_, call, [&] { return real_.rename(from, to, flags); });
  }
  Status change(const RelPath& path, const AttrChange& change) override {
    if (change.size) TRY(listener_.before_loss(path, Loss::kReplaced));
    return with_write(listener_, {.kind = CallKind::kChange, .path = path, .change = &change},
                      [&] { return real_.change(path, change); });
  }

  Result<Attr> stat(const RelPath& path) override { return real_.stat(path); }
  Result<std::vector<Entry>> list(const RelPath& folder) override { return real_.list(folder); }
  Result<Xattrs> xattrs(const RelPath& path) override { return real_.xattrs(path); }
  void inherit(const RelPath& heir, const RelPath& predecessor, bool user_xattrs) override {
    real_.inherit(heir, predecessor, user_xattrs);
  }
  Status sync_folder(const RelPath& folder) override { return real_.sync_folder(folder); }
  Result<Space> space() override { return real_.space(); }
  Status follow_rename(const RelPath& from, const RelPath& to) override {
    return real_.follow_rename(from, to);
  }
  bool watches_entries(const RelPath& folder) override { return real_.watches_entries(folder); }
  EventSource* events() override { return real_.events(); }

 private:
  using Loss = WriteListener::Loss;

  Tree& real_;
  WriteListener& listener_;
};

}  // namespace

std::unique_ptr<Tree> with_listener(Tree& tree, WriteListener& listener) {
  return std::make_unique<ListenedTree>(tree, listener);
}

}  // namespace hermitfs
