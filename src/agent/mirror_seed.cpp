#include "agent/mirror_seed.h"

#include <utility>

#include "base/clock.h"
#include "sync/swap.h"

namespace hermitfs {
namespace {

// The host then sends everything by a merge, which copes with such a filesystem.
Error stored_otherwise() { return {ENOTSUP, "the filesystem changes the modes or times of files"}; }

}  // namespace

Status MirrorSeed::add(std::vector<sync::Delta> deltas) {
  if (health_) health_ = store(std::move(deltas));
  return health_;
}

Status MirrorSeed::make_stage() {
  // New folders would inherit this bit, and a TreeBuilder would take it from them.
  if ((TRY(index_.tree().stat({})).mode & S_ISGID) != 0) return stored_otherwise();
  stage_ = TRY(Stage::make_hidden(index_.tree().root_path()));
  builder_.emplace(stage_->tree(),
                   [this](const sync::Delta& delta, int fd) { return note_file(delta, fd); });
  return {};
}

Status MirrorSeed::store(std::vector<sync::Delta> deltas) {
  if (!stage_) TRY(make_stage());
  for (sync::Delta& delta : deltas) {
    records_.emplace_hint(records_.end(), delta.path, sync::Index::Record{.node = delta.wanted});
    if (!delta.wanted.is_file()) delta.wanted.mtime_ns = AttrChange::kNow;  // sync has none for it
  }
  return builder_->apply(std::move(deltas));
}

Status MirrorSeed::note_file(const sync::Delta& delta, int fd) {
  const Attr attr = TRY(index_.tree().stat_fd(fd));
  if ((attr.mode & sync::kSyncedModeBits) != delta.wanted.mode ||
      attr.mtime_ns != delta.wanted.mtime_ns)
    return stored_otherwise();
  sync::Index::Record& record = records_.at(delta.path);
  record.id = attr.id;
  record.ctime_ns = attr.ctime_ns;
  return {};
}

Status MirrorSeed::publish() {
  TRY(health_);
  if (!stage_) return {};
  TRY(builder_->finish());
  const RelPath stage = TRY(stage_->path_in_root());
  const int64_t now_ns = wall_clock_ns();
  for (auto& [path, record] : records_) {
    record.settled = record.stamp().is_settled(now_ns);
    if (path.depth() != 1) continue;
    const RelPath staged = TRY(stage.child(path.name()));
    TRY(sync::move_to_free_name(index_.tree(), staged, path));
  }
  index_.put_published(std::exchange(records_, {}));
  return {};
}

}  // namespace hermitfs
