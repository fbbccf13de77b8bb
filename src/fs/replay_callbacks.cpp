#include "fs/replay_callbacks.h"

#include <sys/statvfs.h>

#include <exception>

#include "fs/callbacks.h"
#include "fs/event_relay.h"

namespace hermitfs::replayed {
namespace {

// The helper holds the kernel's locks and keeps the mount busy, so it never waits long for a file's
// attributes. Its watchers then hear of the change in a vaguer way.
constexpr auto kLongestWait = 300ms;

const CallbackData& data_of(fuse_req_t request) {
  return *static_cast<const CallbackData*>(fuse_req_userdata(request));
}

// Runs `work`, and answers with its error if it has one.
template <class Work>
auto attempt(fuse_req_t request, const Work& work) {
  const InterruptScope scope([end = Clock::now() + kLongestWait] { return Clock::now() > end; });
  Replayer& replayer = data_of(request).events->replayer();
  decltype(work(replayer)) result = Error{};
  try {
    result = work(replayer);
  } catch (const std::exception& error) {
    result = Error{EIO, error.what()};
  }
  if (!result) fuse_reply_err(request, result.code());
  return result;
}

template <class Work>
void reply_entry(fuse_req_t request, const Work& work) {
  Filesystem& filesystem = *data_of(request).filesystem;
  const Result<Filesystem::NodeInfo> info = attempt(request, work);
  if (!info) return;
  const fuse_entry_param entry = entry_of(*info);
  if (fuse_reply_entry(request, &entry) != 0) filesystem.forget(info->node, 1);
}

void reply_attr(fuse_req_t request, NodeId node, bool sets_times) {
  const auto info =
      attempt(request, [&](Replayer& replayer) { return replayer.stat(node, sets_times); });
  if (info) fuse_reply_attr(request, &info->status, info->attribute_seconds);
}

}  // namespace

void on_lookup(fuse_req_t request, fuse_ino_t parent, const char* name) {
  reply_entry(request, [&](Replayer& replayer) { return replayer.look_up({parent, name}); });
}

void on_getattr(fuse_req_t request, fuse_ino_t node, fuse_file_info*) {
  reply_attr(request, node, false);
}

void on_setattr(fuse_req_t request, fuse_ino_t node, struct stat*, int, fuse_file_info*) {
  reply_attr(request, node, true);
}

void on_mknod(fuse_req_t request, fuse_ino_t parent, const char* name, mode_t mode, dev_t) {
  reply_entry(request, [&](Replayer& replayer) { return replayer.make({parent, name}, mode); });
}

void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char* name, mode_t mode) {
  on_mknod(request, parent, name, S_IFDIR | mode, 0);
}

void on_remove(fuse_req_t request, fuse_ino_t parent, const char* name) {
  if (attempt(request, [&](Replayer& replayer) { return replayer.remove({parent, name}); }))
    fuse_reply_err(request, 0);
}

void on_rename(fuse_req_t request, fuse_ino_t parent, const char* name, fuse_ino_t new_parent,
               const char* new_name, unsigned) {
  const auto rename = [&](Replayer& replayer) {
    return replayer.rename({parent, name}, {new_parent, new_name});
  };
  if (attempt(request, rename)) fuse_reply_err(request, 0);
}

void on_open(fuse_req_t request, fuse_ino_t, fuse_file_info* info) {
  info->fh = 0;
  info->keep_cache = 1;
  info->noflush = 1;
  fuse_reply_open(request, info);
}

void on_statfs(fuse_req_t request, fuse_ino_t) {
  struct statvfs status {};
  status.f_files = data_of(request).events->replayer().token();
  fuse_reply_statfs(request, &status);
}

}  // namespace hermitfs::replayed
