#include "sync/tree_builder.h"

#include <fcntl.h>

#include <array>

#include "base/io.h"

namespace hermitfs::sync {

Status TreeBuilder::apply(std::vector<Step> steps) {
  const PinnedTree::Burst burst(*tree_);
  for (const Step& step : steps)
    if (const Status stored = store(step); !stored)
      return os_error("cannot store " + step.path.str(), stored.code());
  return {};
}

Status TreeBuilder::finish() {
  if (file_) return Error{EPROTO, "the seed ended in the middle of a file"};
  return leave_folders({});
}

Status TreeBuilder::store(const Step& step) {
  const Node& node = step.wanted;
  if (static_cast<bool>(file_) == step.first) return os_error("store", EPROTO);
  TRY(leave_folders(step.path));
  if (node.is_file()) return write(step);
  if (node.is_symlink()) {
    TRY(tree_->symlink(step.path, step.data));
    return tree_->change(step.path, {.mtime_ns = node.mtime_ns});
  }
  TRY(tree_->make(step.path, S_IFDIR | S_IRWXU));
  folders_.push_back({step.path, {.mode = node.mode, .mtime_ns = node.mtime_ns}});
  return {};
}

Status TreeBuilder::write(const Step& step) {
  const Node& node = step.wanted;
  if (step.first) {
    file_ = TRY(tree_->open_fd(step.path, O_WRONLY | O_CREAT | O_EXCL, node.mode & ACCESSPERMS));
    size_ = 0;
  }
  const bool is_hole = step.hole > 0 || is_worth_a_hole(step.data);
  if (!is_hole) TRY(write_at(file_.get(), size_, step.data));
  size_ += step.hole + step.data.size();
  if (!step.last) return {};
  if (is_hole) TRY(check_call(::ftruncate(file_.get(), static_cast<off_t>(size_)), "truncate"));
  const std::array times = {timespec{0, UTIME_OMIT}, to_timespec(node.mtime_ns)};
  TRY(check_call(::futimens(file_.get(), times.data()), "futimens"));
  // A network filesystem may report a full disk only now.
  return check_call(::close(file_.release()), "close");
}

Status TreeBuilder::leave_folders(const RelPath& next) {
  for (; !folders_.empty() && !folders_.back().path.contains(next); folders_.pop_back())
    TRY(tree_->change(folders_.back().path, folders_.back().attributes));
  return {};
}

}  // namespace hermitfs::sync
