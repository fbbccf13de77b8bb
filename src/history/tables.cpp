#include "history/tables.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs::history {
namespace {

// Commits gather for this long, so that a run of commands shares one flush.
constexpr auto kFlushDelay = 500ms;
constexpr uint64_t kPageBytes = 4096;
constexpr off_t kLongestIdleLog = 1 << 20;
constexpr int64_t kMaxFreePages = 256;

// A `record` is an encoded struct. store.cpp, paths.cpp and steps.cpp each own some of the tables.
constexpr const char* kFirstFormat = R"(
  CREATE TABLE settings (id INTEGER PRIMARY KEY, record BLOB NOT NULL);

  CREATE TABLE chunks (id INTEGER PRIMARY KEY, sha256 BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
  CREATE TABLE contents (id INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB, path BLOB NOT NULL,
                         from_host INTEGER NOT NULL, own INTEGER NOT NULL, used INTEGER NOT NULL);
  CREATE UNIQUE INDEX contents_by_key ON contents (key, path);
  CREATE TABLE pieces (content INTEGER, start INTEGER, length INTEGER NOT NULL,
                       chunk INTEGER NOT NULL, PRIMARY KEY (content, start)) WITHOUT ROWID;
  CREATE INDEX pieces_by_chunk ON pieces (chunk);

  CREATE TABLE paths (path BLOB PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
  CREATE TABLE places (id INTEGER PRIMARY KEY AUTOINCREMENT, folder BLOB NOT NULL,
                       mirrored INTEGER NOT NULL, holding INTEGER NOT NULL, lost INTEGER NOT NULL);
  CREATE TABLE pending (place INTEGER, path BLOB, base BLOB NOT NULL, PRIMARY KEY (place, path))
                       WITHOUT ROWID;

  CREATE TABLE steps (id INTEGER PRIMARY KEY, number INTEGER UNIQUE, last_entry INTEGER,
                      kind INTEGER NOT NULL, record BLOB NOT NULL);
  CREATE TABLE entries (id INTEGER PRIMARY KEY AUTOINCREMENT, step INTEGER NOT NULL,
                        place INTEGER NOT NULL, path BLOB NOT NULL, undone_by INTEGER NOT NULL,
                        record BLOB NOT NULL);
  CREATE INDEX entries_by_step ON entries (step, undone_by);
  CREATE INDEX entries_by_path ON entries (path, place);
  CREATE INDEX entries_by_undo ON entries (undone_by) WHERE undone_by != 0;
)";

// The flusher checkpoints the write-ahead log. SQLite does so itself only after 64 MiB.
constexpr const char* kHistoryPragmas =
    "PRAGMA page_size = 4096; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF;"
    "PRAGMA wal_autocheckpoint = 16384; PRAGMA journal_size_limit = 1048576;";

Result<Database> connect_to_history(const std::string& path) {
  // On a file that has tables, this pragma would wait for other writers.
  const bool is_new = ::access(path.c_str(), F_OK) != 0;
  const std::string pragmas =
      std::string(is_new ? "PRAGMA auto_vacuum = INCREMENTAL;" : "") + kHistoryPragmas;
  return Database::open(path, {kFirstFormat}, pragmas.c_str());
}

// SQLite flushes the log itself before it starts the log afresh, which would fall to a command. A
// checkpoint and a write on a second connection get that done now. Where others are reading or
// writing, a later call does it.
Status restart_log(const std::string& path) {
  Database database = TRY(connect_to_history(path));
  TRY(database.run("PRAGMA busy_timeout = 0"));
  TRY(database.run("PRAGMA wal_checkpoint(PASSIVE)"));
  TRY(database.run("PRAGMA wal_checkpoint(TRUNCATE)"));
  std::ignore = database.run("REPLACE INTO settings VALUES (0, randomblob(8))");
  return {};
}

}  // namespace

Result<std::unique_ptr<Tables>> Tables::open(const std::string& path) {
  Database database = TRY(connect_to_history(path));
  return std::unique_ptr<Tables>(new Tables(path, std::move(database)));
}

Tables::~Tables() {
  {
    const Lock lock(flusher_mutex_);
    closing_ = true;
  }
  flusher_woken_.notify_all();
  if (flusher_.joinable()) flusher_.join();
}

Status Tables::transact(const std::function<Status()>& work) {
  const std::lock_guard lock(mutex_);
  if (in_transaction_) return work();
  in_transaction_ = true;
  Status committed = noting_damage(database_.transact(work));
  in_transaction_ = false;
  if (committed) flush_soon();
  return committed;
}

Status Tables::read_consistently(const std::function<Status()>& work) {
  const std::lock_guard lock(mutex_);
  TRY(database_.run("BEGIN"));
  Status read = work();
  std::ignore = database_.run("ROLLBACK");
  return read;
}

Status Tables::run(std::string_view sql, Values values) {
  return transact([&] { return database_.run(sql, values); });
}

Result<int64_t> Tables::insert(std::string_view sql, Values values) {
  const std::lock_guard lock(mutex_);
  TRY(run(sql, values));
  return number("SELECT last_insert_rowid()");
}

Status Tables::query(std::string_view sql, Values values,
                     const std::function<Status(const Row&)>& each) {
  const std::lock_guard lock(mutex_);
  return noting_damage(database_.query(sql, values, each));
}

Result<int64_t> Tables::number(std::string_view sql, Values values) {
  int64_t found = 0;
  TRY(query(sql, values, [&](const Row& row) { return found = row.number(0), Status(); }));
  return found;
}

Result<RelPath> Tables::path_in(const Row& row, int column) const {
  Result<RelPath> path = RelPath::parse(std::string(row.bytes(column)));
  if (!path || path->is_root()) return damaged();
  return path;
}

Error Tables::damaged() const { return {kDamaged, printable(path_) + " is damaged"}; }

Status Tables::noting_damage(Status status) const {
  if (status.code() != kDamaged) return status;
  const UniqueFd marker(::open(damage_marker(path_).c_str(), O_CREAT | O_CLOEXEC, 0600));
  return Error{kDamaged, damaged().message + "; the next mount sets it aside and goes on"};
}

Result<uint64_t> Tables::used_bytes() {
  const std::lock_guard lock(mutex_);
  const int64_t pages = TRY(number("PRAGMA page_count"));
  const int64_t free_pages = TRY(number("PRAGMA freelist_count"));
  return (pages - free_pages) * kPageBytes;
}

// SQLite holds no lock on its write-ahead log, so opening and closing that here releases none.
Status Tables::flush() {
  const std::string log = path_ + "-wal";
  const UniqueFd file = TRY(own_fd(::open(log.c_str(), O_RDONLY | O_CLOEXEC), printable(log)));
  return check_call(::fsync(file.get()), printable(log));
}

void Tables::flush_soon() {
  const Lock lock(flusher_mutex_);
  if (closing_ || std::exchange(unflushed_, true)) return;
  if (!flusher_.joinable()) flusher_ = std::thread(&Tables::flush_in_background, this);
  flusher_woken_.notify_all();
}

void Tables::flush_in_background() {
  Lock lock(flusher_mutex_);
  for (;;) {
    flusher_woken_.wait(lock, [this]() REQUIRES(flusher_mutex_) { return unflushed_ || closing_; });
    flusher_woken_.wait_for(lock, kFlushDelay,
                            [this]() REQUIRES(flusher_mutex_) { return closing_; });
    if (!std::exchange(unflushed_, false)) return;
    lock.unlock();
    Status flushed = flush();
    if (flushed) flushed = shrink();
    if (!flushed) spdlog::warn("cannot flush the history: {}", flushed.error().message);
    lock.lock();
  }
}

// A little at a time, since commands wait for it. Its own commit brings the next round.
Status Tables::shrink() {
  const int64_t free_pages = TRY(number("PRAGMA freelist_count"));
  if (free_pages > kMaxFreePages) TRY(run("PRAGMA incremental_vacuum(4096)"));
  struct stat log {};
  const bool is_long = ::stat((path_ + "-wal").c_str(), &log) == 0 && log.st_size > kLongestIdleLog;
  return is_long ? restart_log(path_) : Status();
}

}  // namespace hermitfs::history
