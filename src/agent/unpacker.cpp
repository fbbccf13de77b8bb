#include "agent/unpacker.h"

#include <fcntl.h>

#include <array>

#include "base/io.h"

namespace hermitfs {

Status Unpacker::add(const Piece& piece) {
  const Status stored = store(piece);
  return stored ? stored : os_error("cannot store " + piece.path.str(), stored.code());
}

Status Unpacker::finish() {
  if (file_) return Error{EPROTO, "the seed ended in the middle of a file"};
  return leave_folders({});
}

Status Unpacker::store(const Piece& piece) {
  if (static_cast<bool>(file_) != (piece.offset > 0)) return os_error("store", EPROTO);
  TRY(leave_folders(piece.path));
  if (S_ISREG(piece.mode)) return write(piece);
  if (S_ISLNK(piece.mode)) {
    TRY(tree_->symlink(piece.path, piece.data));
    return tree_->change(piece.path, {.mtime_ns = piece.mtime_ns});
  }
  TRY(tree_->make(piece.path, S_IFDIR | S_IRWXU));
  folders_.push_back({piece.path, {.mode = piece.mode & ALLPERMS, .mtime_ns = piece.mtime_ns}});
  return {};
}

Status Unpacker::write(const Piece& piece) {
  if (!file_)
    file_ = TRY(tree_->open_fd(piece.path, O_WRONLY | O_CREAT | O_EXCL, piece.mode & ACCESSPERMS));
  TRY(write_at(file_.get(), piece.offset, piece.data));
  if (!piece.is_last()) return {};
  const std::array times = {timespec{0, UTIME_OMIT}, to_timespec(piece.mtime_ns)};
  TRY(check_call(::futimens(file_.get(), times.data()), "futimens"));
  // A network filesystem may report a full disk only now.
  return check_call(::close(file_.release()), "close");
}

Status Unpacker::leave_folders(const RelPath& next) {
  for (; !folders_.empty() && !folders_.back().path.contains(next); folders_.pop_back())
    TRY(tree_->change(folders_.back().path, folders_.back().attributes));
  return {};
}

}  // namespace hermitfs
