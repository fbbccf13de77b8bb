#include "sync/sqlite_file.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>

#include "base/codec.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "sync/conflict_name.h"
#include "sync/content.h"
#include "sync/writers.h"

// The constants and layouts are those of https://www.sqlite.org/fileformat2.html.

namespace hermitfs::sync {
namespace {

using namespace std::string_view_literals;

constexpr auto kWal = "-wal"sv;
constexpr auto kSharedMemory = "-shm"sv;
constexpr auto kJournal = "-journal"sv;
constexpr std::array kSideSuffixes{kWal, kSharedMemory, kJournal};

constexpr auto kDatabaseMagic = "SQLite format 3\0"sv;
constexpr auto kJournalMagic = "\xd9\xd5\x05\xf9\x20\xa1\x63\xd7"sv;
// With its lowest bit set, the log's checksums are over big-endian words.
constexpr uint32_t kWalMagic = 0x377f0682;
constexpr uint32_t kWalIndexVersion = 3007000;
constexpr bool kNativeOrder = std::endian::native == std::endian::big;
constexpr size_t kWalHeaderSize = 32;
constexpr size_t kFrameHeaderSize = 24;

// Every connection that reads holds a shared lock on these bytes, and one that writes to the
// database's file an exclusive one.
constexpr struct flock kExclusiveLock = {
    .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 0x40000002, .l_len = 510};

uint32_t word_at(std::string_view bytes, size_t offset, bool big_endian = true) {
  uint32_t word = 0;
  bytes.copy(reinterpret_cast<char*>(&word), sizeof word, offset);
  return big_endian == kNativeOrder ? word : __builtin_bswap32(word);
}

// Each frame's checksum goes on from the one before it, so a log is valid up to some frame.
struct WalChecksum {
  bool big_endian = false;
  uint32_t first = 0;
  uint32_t second = 0;

  void add(std::string_view bytes) {
    for (size_t at = 0; at < bytes.size(); at += 8) {
      first += word_at(bytes, at, big_endian) + second;
      second += word_at(bytes, at + 4, big_endian) + first;
    }
  }
  bool matches(std::string_view stored) const {
    return first == word_at(stored, 0) && second == word_at(stored, 4);
  }
};

Result<RelPath> side_path(const RelPath& database, std::string_view suffix) {
  return RelPath::parse(database.str() + std::string(suffix));
}

Result<UniqueFd> open_side(PinnedTree& tree, const RelPath& database, std::string_view suffix) {
  return open_regular(tree, TRY(side_path(database, suffix)));
}

// Empty for a file that is missing.
std::string head_of(const Result<UniqueFd>& file) {
  return file ? read_at(file->get(), 0, kWalHeaderSize).value_or("") : "";
}

bool is_wal_header(std::string_view head) {
  return head.size() == kWalHeaderSize && (word_at(head, 0) & ~1U) == kWalMagic;
}

bool is_live_header(std::string_view head) {
  return is_wal_header(head) || head.starts_with(kJournalMagic);
}

bool has_live_journal(PinnedTree& tree, const RelPath& database) {
  return head_of(open_side(tree, database, kJournal)).starts_with(kJournalMagic);
}

// Even a connection that only reads has the shared memory open for writing.
Status check_side_files_unused(PinnedTree& tree, const RelPath& database) {
  for (const std::string_view suffix : kSideSuffixes)
    if (const auto file = open_side(tree, database, suffix); file && has_writer(file->get()))
      return Error{kInUse, "a program has the database open"};
  return {};
}

}  // namespace

bool starts_like_database(int fd) {
  return read_at(fd, 0, kDatabaseMagic.size()).value_or("") == kDatabaseMagic;
}

std::optional<RelPath> database_of(const RelPath& path) {
  const std::string& text = path.str();
  for (const std::string_view suffix : kSideSuffixes) {
    if (!text.ends_with(suffix) || path.name() == suffix) continue;
    if (auto database = RelPath::parse(text.substr(0, text.size() - suffix.size())))
      return std::move(*database);
  }
  return std::nullopt;
}

bool is_side_file(PinnedTree& tree, const RelPath& path) {
  const std::optional<RelPath> database = database_of(path);
  if (!database) return false;
  const std::string head = head_of(open_regular(tree, path));
  if (is_live_header(head)) return true;
  // A journal gets its magic only just before a commit, and may lose it again afterwards.
  const bool is_index = head.size() >= 4 && word_at(head, 0, kNativeOrder) == kWalIndexVersion;
  if (!is_index && !is_all_zeros(head.substr(0, kJournalMagic.size()))) return false;
  const Result<UniqueFd> file = open_regular(tree, *database);
  const std::string database_head = head_of(file);
  // A new database is empty until its first commit.
  return file && (database_head.empty() || database_head.starts_with(kDatabaseMagic) ||
                  has_live_side_file(tree, *database));
}

bool has_live_side_file(PinnedTree& tree, const RelPath& database) {
  return is_wal_header(head_of(open_side(tree, database, kWal))) ||
         has_live_journal(tree, database);
}

bool is_in_transaction(PinnedTree& tree, const RelPath& database, int fd) {
  if (has_live_journal(tree, database)) return true;
  // With a write-ahead log, only committed pages ever reach the file.
  if (open_side(tree, database, kWal)) return false;
  // A connection in exclusive mode keeps its lock and its journal between transactions.
  if (const auto journal = open_side(tree, database, kJournal);
      journal && has_writer(journal->get()))
    return false;
  // The journal may be in memory, or turned off.
  struct flock lock = kExclusiveLock;
  lock.l_type = F_RDLCK;
  return ::fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

Digest database_stamp(PinnedTree& tree, const RelPath& database) {
  std::string stamps;
  for (const std::string_view suffix : {""sv, kWal, kJournal}) {
    const Result<RelPath> path = side_path(database, suffix);
    const Result<Attr> attr = path ? tree.stat(*path) : path.error();
    stamps += encode(attr ? attr->stamp() : Stamp());
  }
  return Digest::of(stamps);
}

Result<std::optional<WriteAheadLog>> WriteAheadLog::read(PinnedTree& tree,
                                                         const RelPath& database) {
  Result<UniqueFd> file = open_side(tree, database, kWal);
  if (file.code() == EACCES) return file.error();
  const std::string header = head_of(file);
  if (!is_wal_header(header)) return std::nullopt;

  WriteAheadLog log;
  log.file_ = std::move(*file);
  log.mtime_ns_ = TRY(tree.stat_fd(log.file_.get())).mtime_ns;
  const uint64_t page_size = log.page_size_ = word_at(header, 8);
  WalChecksum checksum{.big_endian = word_at(header, 0) != kWalMagic};
  checksum.add(header.substr(0, 24));
  if (!std::has_single_bit(page_size) || page_size < 512 || page_size > 65536 ||
      !checksum.matches(header.substr(24)))
    return std::nullopt;

  // A frame's header has its page's number, the database's size if it commits, the log's salt and
  // the checksum.
  std::vector<std::pair<uint64_t, uint64_t>> uncommitted;
  const uint64_t frame_size = kFrameHeaderSize + page_size;
  for (uint64_t offset = kWalHeaderSize;; offset += frame_size) {
    const std::string bytes = TRY(read_at(log.file_.get(), offset, frame_size));
    const std::string_view frame = bytes;
    if (frame.size() < frame_size || frame.substr(8, 8) != header.substr(16, 8)) break;
    checksum.add(frame.substr(0, 8));
    checksum.add(frame.substr(kFrameHeaderSize));
    const uint64_t page = word_at(frame, 0);
    if (page == 0 || !checksum.matches(frame.substr(16))) break;
    uncommitted.emplace_back((page - 1) * page_size, offset + kFrameHeaderSize);
    if (word_at(frame, 4) == 0) continue;
    log.database_size_ = word_at(frame, 4) * page_size;
    for (const auto& [place, source] : std::exchange(uncommitted, {})) log.pages_[place] = source;
    TRY(InterruptScope::check());
  }
  if (log.database_size_ == 0) return std::nullopt;
  if (log.database_size_ > kMaxFileSize) return os_error("its write-ahead log", EFBIG);
  log.pages_.erase(log.pages_.lower_bound(log.database_size_), log.pages_.end());
  return log;
}

Status WriteAheadLog::overlay(uint64_t offset, std::string& block) const {
  const uint64_t end = offset + block.size();
  for (auto page = pages_.lower_bound(offset - offset % page_size_);
       page != pages_.end() && page->first < end; ++page) {
    const uint64_t first = std::max(page->first, offset);
    const uint64_t length = std::min(page->first + page_size_, end) - first;
    const std::string part = TRY(read_at(file_.get(), page->second + first - page->first, length));
    part.copy(&block[first - offset], part.size());
  }
  return {};
}

Status WriteAheadLog::checkpoint(int database_fd) const {
  for (const auto& [place, source] : pages_)
    TRY(write_at(database_fd, place, TRY(read_at(file_.get(), source, page_size_))));
  TRY(check_call(::ftruncate(database_fd, static_cast<off_t>(database_size_)), "truncate"));
  return check_call(::fsync(database_fd), "fsync");
}

Status close_database(PinnedTree& tree, const RelPath& database) {
  TRY(check_side_files_unused(tree, database));
  if (has_live_journal(tree, database)) return Error{kInUse, "the database has a live journal"};
  const auto has_side_file = [&](std::string_view suffix) {
    return open_side(tree, database, suffix) && is_side_file(tree, *side_path(database, suffix));
  };
  if (has_side_file(kJournal)) TRY(tree.unlink(*side_path(database, kJournal)));
  if (!has_side_file(kWal)) return {};

  const UniqueFd file = TRY(tree.open_fd(database, O_RDWR | O_NONBLOCK | O_NOCTTY));
  struct flock lock = kExclusiveLock;
  if (::fcntl(file.get(), F_OFD_SETLK, &lock) != 0 && (errno == EAGAIN || errno == EACCES))
    return Error{kInUse, "a program has the database open"};
  if (const std::optional<WriteAheadLog> log = TRY(WriteAheadLog::read(tree, database)))
    TRY(log->checkpoint(file.get()));
  if (has_side_file(kSharedMemory)) std::ignore = tree.unlink(*side_path(database, kSharedMemory));
  return tree.unlink(TRY(side_path(database, kWal)));
}

Status move_orphaned_side_files(PinnedTree& tree, const RelPath& database) {
  TRY(check_side_files_unused(tree, database));
  for (const std::string_view suffix : {kWal, kJournal}) {
    if (!is_live_header(head_of(open_side(tree, database, suffix)))) continue;
    const RelPath orphan = TRY(side_path(database, suffix));
    TRY(tree.rename(orphan, TRY(unique_conflict_path(orphan)), 0));
  }
  return {};
}

}  // namespace hermitfs::sync
