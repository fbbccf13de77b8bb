#include "remotefs/remote_state.h"

#include <cstdio>
#include <utility>

namespace hermitfs {

Result<Attr> RemoteState::look_up(Lock& lock, const RelPath& path) {
  if (auto pending = foreseen.find(path)) return std::move(*pending);
  return lister.look_up(lock, path);
}

Status RemoteState::apply(const msg::PathOp& request, Result<msg::Effects> effects,
                          bool abandoned) {
  using Kind = msg::PathOp::Kind;
  if (!effects || effects->changes.empty())  // failed, or applied by an earlier agent
    for (const RelPath& path : {request.path, request.from.value_or(request.path)})
      inodes.expire(path.parent());
  if (!effects) return effects.error();
  if (request.kind == Kind::kRename) {
    const bool exchange = (request.mode & RENAME_EXCHANGE) != 0;
    // A listing may already show what an earlier agent did.
    if (!exchange && !effects->changes.empty()) inodes.move_folder(*request.from, request.path);
    updater.apply_rename(*request.from, request.path, exchange, abandoned);
  }
  if (request.kind == Kind::kUnlink) writes.unnamed(request.path, true);
  if (request.change.size == 0U && !effects->files.empty())
    writes.emptied(inodes.from_agent(effects->files.front().after).id);
  updater.apply(std::move(*effects), abandoned);
  return {};
}

void RemoteState::count_answer(OpenFile& file) {
  if (++file.answered < file.sent) return;
  inodes.drop_pending(file.id);
  if (std::exchange(file.conflicted, false)) updater.invalidate(file.id);
  files.retire(file);
}

void RemoteState::waited_for_change(const RelPath& path) {
  foreseen.touch(path.parent(), link.remote_clock_ns());
  bursts.add(Clock::now(), link.status().round_trip_time);
}

void foresee_change(Attr& attr, const AttrChange& change, int64_t now_ns) {
  attr.ctime_ns = now_ns;
  if (change.size) {
    attr.size = *change.size;
    attr.mtime_ns = now_ns;
  }
  if (change.mode) attr.mode = (attr.mode & S_IFMT) | (*change.mode & ALLPERMS);
  const auto at = [now_ns](int64_t time) { return time == AttrChange::kNow ? now_ns : time; };
  if (change.atime_ns) attr.atime_ns = at(*change.atime_ns);
  if (change.mtime_ns) attr.mtime_ns = at(*change.mtime_ns);
}

}  // namespace hermitfs
