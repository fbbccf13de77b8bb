#include "sync/tree_builder.h"

#include <fcntl.h>

#include <array>

namespace hermitfs::sync {

Status TreeBuilder::apply(std::vector<Delta> deltas) {
  const PinnedTree::Burst burst(*tree_);
  for (const Delta& delta : deltas)
    if (const Status stored = store(delta); !stored)
      return os_error("cannot store " + delta.path.str(), stored.code());
  return {};
}

Status TreeBuilder::finish() {
  if (file_.fd) return Error{EPROTO, "the seed ended in the middle of a file"};
  return leave_folders({});
}

Status TreeBuilder::store(const Delta& delta) {
  const Node& node = delta.wanted;
  if (static_cast<bool>(file_.fd) == delta.first) return os_error("store", EPROTO);
  TRY(leave_folders(delta.path));
  if (node.is_file()) return write(delta);
  if (node.is_symlink()) {
    TRY(tree_->symlink(delta.path, delta.data));
    return tree_->change(delta.path, {.mtime_ns = node.mtime_ns});
  }
  TRY(tree_->make(delta.path, S_IFDIR | S_IRWXU));
  folders_.push_back({delta.path, {.mode = node.mode, .mtime_ns = node.mtime_ns}});
  return {};
}

Status TreeBuilder::write(const Delta& delta) {
  const Node& node = delta.wanted;
  if (delta.first)
    file_ = {TRY(tree_->open_fd(delta.path, O_WRONLY | O_CREAT | O_EXCL, node.mode & ACCESSPERMS))};
  file_.size += delta.hole;
  TRY(file_.write(delta.data));
  if (!delta.last) return {};
  TRY(file_.finish());
  const std::array times = {timespec{0, UTIME_OMIT}, to_timespec(node.mtime_ns)};
  TRY(check_call(::futimens(file_.fd.get(), times.data()), "futimens"));
  if (on_file_) TRY(on_file_(delta, file_.fd.get()));
  // A network filesystem may report a full disk only now.
  return check_call(::close(file_.fd.release()), "close");
}

Status TreeBuilder::leave_folders(const RelPath& next) {
  for (; !folders_.empty() && !folders_.back().path.contains(next); folders_.pop_back())
    TRY(tree_->change(folders_.back().path, folders_.back().attributes));
  return {};
}

}  // namespace hermitfs::sync
