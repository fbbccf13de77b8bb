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
  Lock lock(image_.mutex);
  TRY(image_.await_writes(lock, *file_));
  if (handle_->diverted) {
    const auto as_opened = [&image = image_, id = file_->attr.id](Result<Attr> answer,
                                                                  bool) -> Result<Attr> {
      Attr attr = image.shown(TRY(std::move(answer)));
      attr.id = id;
      attr.mode = S_IFREG | (attr.mode & ALLPERMS);
      return attr;
    };
    return image_.ask(lock, msg::StatHandle{image_.announce(*file_, *handle_)}, as_opened);
  }
  const bool watched = TRY(refresh(lock));
  return image_.view(file_->attr, watched);
}

// Makes sure that what the image has of this file can be believed. True if it is watched.
Result<bool> RemoteFile::refresh(Lock& lock) {
  if (file_->unanswered() > 0) return false;
  const auto since = Clock::now();
  if (const auto path = file_->path) {
    const auto attr = lister_.look_up(lock, *path);
    if (attr && attr->id == file_->attr.id) return attr->watched;
    if (!attr && attr.code() != ENOENT && attr.code() != ENOTDIR && attr.code() != EACCES)
      return attr.error();
  }
  if (image_.listings.is_recent(file_->checked, since)) return false;
  const Status status = refresh_by_handle(lock);
  if (status.code() == ESTALE) image_.fall_back(*file_);
  const bool whole_here =
      whole_on_disk_ || image_.contents.has_all(file_->attr.id, file_->attr.size);
  if (!status && (status.code() != ESTALE || handle_->access != O_RDONLY || !whole_here))
    return root_cause(status.error(), *outcome_, *handle_);
  file_->checked = Clock::now();
  return false;
}

bool RemoteFile::is_whole_on_disk(Lock& lock) {
  const auto key = image_.disk_key(file_->attr, 0);
  if (!key) return false;
  lock.unlock();
  const bool whole = image_.disk.count(key->id, key->stamp) * kPieceSize >= key->stamp.size;
  lock.lock();
  return whole_on_disk_ = whole && file_->attr.stamp() == key->stamp;
}

Result<uint64_t> RemoteFile::seek(uint64_t offset, int whence) {
  const Attr attr = TRY(stat());
  if (attr.size < kSmallestSparseFile || attr.blocks >= attr.size / 512 || offset >= attr.size)
    return File::seek(offset, whence);
  Lock lock(image_.mutex);
  const msg::Seek request{image_.announce(*file_, *handle_), offset, whence};
  lock.unlock();
  const auto found = image_.link.call(request);
  if (found.code() == ESTALE) return File::seek(offset, whence);  // it is read from the caches
  return std::clamp<uint64_t>(TRY(found).offset, offset, INT64_MAX);
}

Status RemoteFile::refresh_by_handle(Lock& lock) {
  return image_.ask(lock, msg::StatHandle{image_.announce(*file_, *handle_)},
                    [&image = image_](Result<Attr> attr, bool) -> Status {
                      image.apply(TRY(std::move(attr)));
                      return {};
                    });
}

Result<std::string> RemoteFile::read(uint64_t offset, size_t size) {
  Lock lock(image_.mutex);
  TRY(refresh(lock));
  auto data = read_range(lock, offset, size);
  if (data.code() == ESTALE && image_.fall_back(*file_)) return read_range(lock, offset, size);
  if (!data) return root_cause(data.error(), *outcome_, *handle_);
  return data;
}

Result<std::string> RemoteFile::read_range(Lock& lock, uint64_t offset, size_t size) {
  std::string data;
  while (data.size() < size) {
    const uint64_t at = offset + data.size();
    if (!TRY(
            read_piece(lock, at, std::min(size - data.size(), kPieceSize - at % kPieceSize), data)))
      break;
  }
  read_ahead(lock, offset, size);
  return data;
}

Result<bool> RemoteFile::read_piece(Lock& lock, uint64_t offset, size_t size, std::string& data) {
  const uint64_t index = offset / kPieceSize;
  const size_t skip = offset % kPieceSize;
  const auto take = [&](std::string_view piece, size_t length) {
    const std::string_view part = piece.substr(std::min(skip, piece.size()), length);
    data.append(part).append(length - part.size(), '\0');
    return length == size;
  };

  // What another request brings is good only if it reaches the cache: it may predate our writes.
  const std::pair key(file_->attr.id, index);
  if (image_.pieces_asked.contains(key)) read_ahead(lock, offset, size);
  TRY(image_.await(lock, [&] { return !image_.pieces_asked.contains(key); }));
  if (!file_->contested) {
    if (offset < file_->attr.size && !image_.contents.has(key.first, index))
      load_from_disk(lock, index);
    if (offset >= file_->attr.size) return false;
    if (ContentCache::Piece* piece = image_.contents.use(key.first, index)) {
      if (std::exchange(piece->fetched_ahead, false)) prefetcher_.used(piece->data.size());
      return take(piece->data, std::min(size, file_->attr.size - offset));
    }
  }

  const auto answer = std::make_shared<std::optional<Result<msg::Piece>>>();
  TRY(ask_for(index, nullptr, [answer](Result<msg::Piece> piece) { *answer = std::move(piece); }));
  if (file_->attr.size <= kPieceSize && file_->path) prefetcher_.missed(*file_->path);
  read_ahead(lock, offset, size);
  TRY(image_.await(lock, [&] { return answer->has_value(); }));
  const msg::Piece piece = TRY(std::move(**answer));
  return take(piece.data, std::min(size, piece.size() - std::min(skip, piece.size())));
}

void RemoteFile::load_from_disk(Lock& lock, uint64_t index) {
  const auto key = image_.disk_key(file_->attr, index);
  if (!key || file_->unanswered() > 0) return;
  lock.unlock();
  auto data = image_.disk.get(*key);
  lock.lock();
  if (data && file_->unanswered() == 0 && file_->attr.stamp() == key->stamp)
    image_.contents.put(file_->attr.id, {key->stamp, true}, index, {std::move(*data)});
}

Status RemoteFile::ask_for(uint64_t index, Permit credit,
                           std::function<void(Result<msg::Piece>)> done) {
  const std::pair key(file_->attr.id, index);
  const auto arrive = [&image = image_, key, done = std::move(done)](Result<msg::Piece> piece) {
    const std::lock_guard held(image.mutex);
    if (piece) image.apply(*piece, key.second, false);
    image.pieces_asked.erase(key);
    if (done) done(std::move(piece));
    image.changed.notify_all();
  };
  TRY(image_.link.send(msg::Read{image_.announce(*file_, *handle_), index}, arrive,
                       {.credit = std::move(credit)}));
  image_.pieces_asked.insert(key);
  return {};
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
  while (next_ahead_ * kPieceSize < std::min(until, file_->attr.size) && file_->unanswered() == 0) {
    const uint64_t index = next_ahead_;
    const auto key = image_.disk_key(file_->attr, index);
    lock.unlock();
    const bool on_disk = key && image_.disk.has(*key);
    lock.lock();
    if (index != next_ahead_) return;  // another read is at it
    const FileId& id = file_->attr.id;
    if (!on_disk && !image_.contents.has(id, index) && !image_.pieces_asked.contains({id, index})) {
      Permit credit = image_.link.try_reserve(kPieceSize);
      if (!credit || !ask_for(index, std::move(credit), nullptr)) return;
    }
    ++next_ahead_;
  }
}

}  // namespace hermitfs
