#include <fcntl.h>

#include <algorithm>

#include "remotefs/remote_file.h"

namespace hermitfs {
namespace {

// The kernel reads ahead with several requests at once, which may arrive out of order.
constexpr uint64_t kSequentialSlack = 4 * kPieceSize;
constexpr uint64_t kLongestReadAhead = 8 << 20;
// Reading the holes of a smaller file costs no more than asking where they are.
constexpr uint64_t kSmallestSparseFile = 1 << 20;

}  // namespace

Result<Attr> RemoteFile::stat() {
  StateLock lock(state_);
  // Only the answer to a write tells the file's times.
  TRY(state_.client.wait(lock,
                         [this, last = file_->last_write] { return file_->answered >= last; }));
  if (handle_->redirected) {
    Attr other = state_.inodes.from_agent(
        TRY(state_.client.call(lock, msg::StatHandle{.handle = announce()})));
    other.id = file_->id;
    other.mode = S_IFREG | (other.mode & ALLPERMS);
    return other;
  }
  const bool watched = TRY(refresh(lock));
  return state_.foreseen.as_shown(state_.inodes.view(attr(), watched));
}

Result<Xattrs> RemoteFile::xattrs() {
  StateLock lock(state_);
  if (!handle_->redirected) {
    TRY(refresh(lock));
    // The confirmed ones are current, since a change to them is never left pending.
    const uint64_t digest = state_.inodes.confirmed(file_->id)->xattr_digest;
    if (const Xattrs* known = state_.xattrs.find(digest)) return *known;
  }
  return state_.xattrs.fetch(lock, {.handle = announce()});
}

// Makes sure that what the caches have of this file is fresh. True if it is watched.
Result<bool> RemoteFile::refresh(Lock& lock) {
  if (file_->unanswered() > 0) return false;
  const auto since = Clock::now();
  if (const auto path = file_->path) {
    const auto found = state_.look_up(lock, *path);
    if (found && found->id == file_->id) return found->watched;
    if (!found && found.code() != ENOENT && found.code() != ENOTDIR && found.code() != EACCES)
      return found.error();
  }
  if (state_.inodes.is_recent(file_->checked, since)) return false;
  const Status status = refresh_by_handle(lock);
  if (status.code() == ESTALE) restore_backup();
  const bool whole_here = whole_on_disk_ || state_.blocks.has_all(file_->id, attr().size);
  if (!status && (status.code() != ESTALE || handle_->access != O_RDONLY || !whole_here))
    return outcome_->root_cause(status.error(), *handle_);
  if (!status) handle_->announced = false;  // so that the cached copy is backed up before it goes
  file_->checked = Clock::now();
  return false;
}

Status RemoteFile::refresh_by_handle(Lock& lock) {
  const auto take = [&updater = state_.updater](Result<Attr> answer, bool)
                        REQUIRES(state_.mutex) -> Status {
    updater.apply_fstat(TRY(std::move(answer)));
    return {};
  };
  return state_.client.call(lock, msg::StatHandle{.handle = announce()}, take);
}

bool RemoteFile::restore_backup() {
  if (!state_.files.restore_backup(*file_)) return false;
  state_.updater.observer().file_changed(file_->id, false);
  return true;
}

bool RemoteFile::is_whole_on_disk(Lock& lock) {
  const auto key = state_.disk_key(attr(), 0);
  if (!key) return false;
  bool whole = false;
  state_.client.unlocked(lock, [&] { whole = state_.disk.has_all(key->id, key->stamp); });
  return whole_on_disk_ = whole && attr().stamp() == key->stamp;
}

Result<uint64_t> RemoteFile::seek(uint64_t offset, int whence) {
  const Attr now = TRY(stat());
  if (now.size >= kSmallestSparseFile && now.blocks < now.size / 512 && offset < now.size) {
    StateLock lock(state_);
    const auto found = state_.client.call(
        lock, msg::Seek{.handle = announce(), .offset = offset, .whence = whence});
    // A file that the sandbox no longer has is read from the caches, which know of no holes.
    if (found.code() != ESTALE) return std::clamp<uint64_t>(TRY(found), offset, INT64_MAX);
  }
  return File::seek(offset, whence);
}

Result<std::string> RemoteFile::read(uint64_t offset, size_t size) {
  StateLock lock(state_);
  TRY(refresh(lock));
  auto data = read_range(lock, offset, size);
  if (data.code() == ESTALE && restore_backup()) return read_range(lock, offset, size);
  if (!data) return outcome_->root_cause(data.error(), *handle_);
  return data;
}

Result<std::string> RemoteFile::read_range(Lock& lock, uint64_t offset, size_t size) {
  std::string data;
  for (bool more = true; more && data.size() < size;) {
    const uint64_t at = offset + data.size();
    const size_t part = std::min(size - data.size(), kPieceSize - at % kPieceSize);
    more = TRY(read_block(lock, at, part, data));
  }
  read_ahead(lock, offset, size);
  return data;
}

Result<bool> RemoteFile::read_block(Lock& lock, uint64_t offset, size_t size, std::string& data) {
  const uint64_t index = offset / kPieceSize;
  BlockCache& blocks = state_.blocks;
  if (index == 0 && file_->path) prefetcher_.used(*file_->path, attr());
  // What another request brings is good only if it reaches the cache: it may predate our writes.
  if (blocks.is_in_flight(file_->id, index)) read_ahead(lock, offset, size);
  TRY(state_.client.wait(lock, [&] { return !blocks.is_in_flight(file_->id, index); }));
  if (!file_->conflicted) {
    if (offset < attr().size && !blocks.has(file_->id, index)) load_from_disk(lock, index);
    if (offset >= attr().size) return false;
    const size_t length = std::min(size, attr().size - offset);
    if (blocks.read(file_->id, offset, length, data)) return length == size;
  }

  const auto answer = std::make_shared<std::optional<Result<msg::Block>>>();
  TRY(fetch(index, nullptr, [answer](Result<msg::Block> block) { *answer = std::move(block); }));
  if (index == 0 && file_->path) prefetcher_.missed(*file_->path, attr());
  read_ahead(lock, offset, size);
  TRY(state_.client.wait(lock, [&] { return answer->has_value(); }));
  const msg::Block block = TRY(std::move(**answer));
  const size_t skip = offset % kPieceSize;
  const size_t length = std::min(size, block.size() - std::min(skip, block.size()));
  const size_t end = data.size() + length;
  data.append(block.data, std::min(skip, block.data.size()), length).resize(end);
  return length == size;
}

void RemoteFile::load_from_disk(Lock& lock, uint64_t index) {
  const auto key = state_.disk_key(attr(), index);
  if (!key || file_->unanswered() > 0) return;
  std::optional<std::string> data;
  state_.client.unlocked(lock, [&] { data = state_.disk.get(*key); });
  if (data && file_->unanswered() == 0 && attr().stamp() == key->stamp)
    state_.blocks.put(file_->id, {key->stamp, true}, index, std::move(*data));
}

Status RemoteFile::fetch(uint64_t index, Permit credit,
                         std::function<void(Result<msg::Block>)> done) {
  const auto arrive = [&updater = state_.updater, &blocks = state_.blocks, id = file_->id, index,
                       done = std::move(done)](Result<msg::Block> block) REQUIRES(state_.mutex) {
    if (block) updater.apply_block(*block, index);
    blocks.set_in_flight(id, index, false);
    if (done) done(std::move(block));
  };
  TRY(state_.client.send(msg::Read{.handle = announce(), .index = index}, arrive,
                         std::move(credit)));
  state_.blocks.set_in_flight(file_->id, index, true);
  return {};
}

Status RemoteFile::fetch_last_block(Lock& lock,
                                    const std::shared_ptr<std::optional<Status>>& outcome) {
  if (attr().size <= kPieceSize) return {};
  const uint64_t index = (attr().size - 1) / kPieceSize;
  if (state_.blocks.is_missing(file_->id, index)) load_from_disk(lock, index);
  if (!state_.blocks.is_missing(file_->id, index) || file_->unanswered() > 0) return {};
  outcome->reset();
  return fetch(index, nullptr, [outcome](const Result<msg::Block>& block) {
    *outcome = block ? Status() : block.error();
  });
}

// Asks for what follows a run of sequential reads: further as the run grows, and only while the
// window has room. It may be called more than once for a read.
void RemoteFile::read_ahead(Lock& lock, uint64_t offset, size_t size) {
  if (offset > run_end_ + kSequentialSlack || offset + kSequentialSlack < run_end_) {
    run_start_ = run_end_ = offset;
    next_ahead_ = 0;
  }
  run_end_ = std::max(run_end_, offset + size);
  const uint64_t run = run_end_ - run_start_;
  if (run < kPieceSize / 2) return;
  const uint64_t until = run_end_ + std::min(kLongestReadAhead, 8 * run);

  next_ahead_ = std::max(next_ahead_, run_end_ / kPieceSize);
  while (next_ahead_ * kPieceSize < std::min(until, attr().size) && file_->unanswered() == 0) {
    const uint64_t index = next_ahead_;
    const auto key = state_.disk_key(attr(), index);
    bool on_disk = false;
    state_.client.unlocked(lock, [&] { on_disk = key && state_.disk.has(*key); });
    if (index != next_ahead_) return;  // another read is at it
    if (!on_disk && state_.blocks.is_missing(file_->id, index)) {
      Permit credit = state_.link.try_reserve(kPieceSize);
      if (!credit || !fetch(index, std::move(credit), nullptr)) return;
    }
    ++next_ahead_;
  }
}

}  // namespace hermitfs
