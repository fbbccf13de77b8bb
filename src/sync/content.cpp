#include "sync/content.h"

#include <fcntl.h>

#include <algorithm>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "sync/digest_cache.h"
#include "sync/writers.h"

namespace hermitfs::sync {
namespace {

Result<HashResult> hash_database(PinnedTree& tree, const RelPath& path) {
  const Error busy{kInUse, "a transaction is writing to the database"};
  // Taken first, since the log is read when the content is opened.
  const Digest stamp = database_stamp(tree, path);
  const Content content = TRY(Content::open(tree, path));
  if (is_in_transaction(tree, path, content.fd())) return busy;

  const Attr attr = TRY(tree.stat_fd(content.fd()));
  HashResult hashed{.size = attr.size, .mtime_ns = attr.mtime_ns, .is_database = true};
  if (const WriteAheadLog* log = content.log()) {
    hashed.size = log->database_size();
    hashed.mtime_ns = std::max(attr.mtime_ns, log->mtime_ns());
    hashed.log_stamp = stamp;
  }
  const auto check_unchanged = [&] {
    return database_stamp(tree, path) == stamp ? Status() : busy;
  };
  Hasher hasher;
  TRY(content.add_to(hasher, 0, hashed.size, check_unchanged));
  TRY(check_unchanged());
  if (is_in_transaction(tree, path, content.fd())) return busy;
  hashed.digest = hasher.digest();
  return hashed;
}

}  // namespace

Result<UniqueFd> open_regular(const PinnedTree& tree, const RelPath& path, uint64_t* size) {
  UniqueFd file = TRY(tree.open_fd(path, O_RDONLY | O_NONBLOCK | O_NOCTTY));
  struct stat facts {};
  TRY(check_call(::fstat(file.get(), &facts), "stat"));
  if (!S_ISREG(facts.st_mode)) return Error{kRaced, "it is no longer a regular file"};
  if (size != nullptr) *size = facts.st_size;
  return file;
}

Result<Content> Content::open(PinnedTree& tree, const RelPath& path) {
  Content content;
  uint64_t size = 0;
  content.file_ = TRY(open_regular(tree, path, &size));
  // An encrypted database has no magic, and neither has a new one before its first commit.
  content.is_database_ = has_database_size(size) &&
                         (starts_like_database(content.fd()) || has_live_side_file(tree, path));
  if (content.is_database_) content.log_ = TRY(WriteAheadLog::read(tree, path));
  return content;
}

Result<std::string> Content::read(uint64_t offset, uint64_t length) const {
  if (!log_) return read_at(fd(), offset, length);
  length = std::min(length, log_->database_size() - std::min(offset, log_->database_size()));
  std::string block = TRY(read_at(fd(), offset, length));
  block.resize(length);
  TRY(log_->overlay(offset, block));
  return block;
}

Status Content::for_each(uint64_t offset, uint64_t length, const BlockSink& take,
                         const HoleSink& take_hole) const {
  if (!log_) return for_each_block(fd(), offset, length, take, take_hole);
  for (const uint64_t end = std::min(offset + length, log_->database_size()); offset < end;
       offset += kBatchBytes) {
    TRY(take(TRY(read(offset, std::min<uint64_t>(end - offset, kBatchBytes)))));
    TRY(InterruptScope::check());
  }
  return {};
}

ByteRange Content::next_data(uint64_t offset, uint64_t end) const {
  return log_ ? ByteRange{offset, end - offset} : hermitfs::next_data(fd(), offset, end);
}

Status Content::add_to(Hasher& hasher, uint64_t offset, uint64_t length,
                       const std::function<Status()>& between_blocks) const {
  const auto take = [&](std::string_view block) {
    hasher.add(block);
    return between_blocks ? between_blocks() : Status();
  };
  return for_each(offset, length, take,
                  [&](uint64_t hole) { return hasher.add_zeros(hole), Status(); });
}

Result<HashResult> hash_file(PinnedTree& tree, const RelPath& path, const Attr& attr,
                             const Node& earlier) {
  const Content content = TRY(Content::open(tree, path));
  if (content.is_database()) return hash_database(tree, path);
  HashResult hashed{.size = attr.size, .mtime_ns = attr.mtime_ns};
  const bool is_recent = attr.ctime_ns > wall_clock_ns() - kWritebackTime.count();
  hashed.had_writer = (is_recent || !earlier.absent()) && has_writer(content.fd());
  if (attr.size <= kBatchBytes) {
    hashed.digest = Digest::of(hashed.bytes.emplace(TRY(content.read(0, attr.size))));
    return hashed;
  }
  if (attr.size < kLargeFile || !earlier.is_file() || earlier.size > attr.size) {
    hashed.digest = TRY(digest_file(content.fd(), attr.size));
    return hashed;
  }
  Hasher hasher;
  TRY(content.add_to(hasher, 0, earlier.size));
  hashed.extends = hasher.digest() == earlier.digest;
  TRY(content.add_to(hasher, earlier.size, attr.size - earlier.size));
  hashed.digest = hasher.digest();
  return hashed;
}

}  // namespace hermitfs::sync
