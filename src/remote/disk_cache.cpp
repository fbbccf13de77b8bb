#include "remote/disk_cache.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/codec.h"

namespace hermitfs {
namespace {

// Past this the disk is slower than the link, and pieces go unsaved.
constexpr size_t kMaxQueuedBytes = 24 << 20;
// Lets a transaction fill.
constexpr auto kGatherTime = 30ms;
// The reader that waits for the link comes first.
constexpr int kWriterNiceness = 10;

constexpr const char* kPiecesSchema =
    "CREATE TABLE pieces (file BLOB, piece INTEGER, stamp BLOB, data BLOB, UNIQUE (file, piece))";
// Large pages take an eighth of the system calls. The log is folded in at 16 MiB.
constexpr const char* kCachePragmas =
    "PRAGMA page_size = 32768; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 512;"
    "PRAGMA journal_size_limit = 16777216; PRAGMA secure_delete = FAST";

}  // namespace

DiskCache::DiskCache(const std::string& folder, uint64_t capacity)
    : path_(folder + "/content.db"),
      capacity_(capacity),
      off_(folder.empty()),
      filled_(::access(path_.c_str(), F_OK) == 0) {}

Status DiskCache::connect(std::optional<Database>& database) const {
  if (database) return {};
  database = TRY(Database::open(path_, {kPiecesSchema}, kCachePragmas));
  return {};
}

bool DiskCache::has(const Key& key) {
  return select("SELECT '' FROM pieces WHERE file = ? AND piece = ? AND stamp = ?", key)
      .has_value();
}

std::optional<std::string> DiskCache::get(const Key& key) {
  return select("SELECT data FROM pieces WHERE file = ? AND piece = ? AND stamp = ?", key);
}

std::optional<std::string> DiskCache::select(const char* sql, const Key& key) {
  if (off_ || !filled_) return std::nullopt;
  {
    const std::lock_guard lock(mutex_);
    if (to_forget_.contains(key.id) || forgetting_.contains(key.id)) return std::nullopt;
  }
  const std::lock_guard lock(reader_mutex_);
  std::optional<std::string> data;
  Status status = connect(reader_);
  if (status)
    status =
        reader_->query(sql, {encode(key.id), static_cast<int64_t>(key.index), encode(key.stamp)},
                       [&](const Database::Row& row) { return data = row.bytes(0), Status(); });
  if (!status) switch_off(status.error());
  return data;
}

void DiskCache::put(const Key& key, const std::string& data) {
  const std::lock_guard lock(mutex_);
  if (off_ || queued_bytes_ > kMaxQueuedBytes) return;
  to_put_.emplace_back(key, data);
  queued_bytes_ += data.size() + sizeof key;
  schedule();
}

void DiskCache::forget(const FileId& id) {
  const std::lock_guard lock(mutex_);
  if (off_ || (!filled_ && !scheduled_)) return;
  to_forget_.insert(id);
  schedule();
}

void DiskCache::schedule() {
  if (!std::exchange(scheduled_, true)) worker_.post([this] { write_out(); });
}

void DiskCache::write_out() {
  ::setpriority(PRIO_PROCESS, ::gettid(), kWriterNiceness);
  std::this_thread::sleep_for(kGatherTime);
  std::unique_lock lock(mutex_);
  const auto pieces = std::exchange(to_put_, {});
  const size_t bytes = queued_bytes_;
  forgetting_ = std::exchange(to_forget_, {});
  lock.unlock();

  // Forgetting comes last, since it may be meant for a piece of this very batch.
  Status status = connect(writer_);
  if (status)
    status = writer_->transact([&]() -> Status {
      for (const auto& [key, data] : pieces)
        TRY(writer_->run(
            "INSERT OR REPLACE INTO pieces VALUES (?, ?, ?, ?)",
            {encode(key.id), static_cast<int64_t>(key.index), encode(key.stamp), data}));
      for (const FileId& id : forgetting_)
        TRY(writer_->run("DELETE FROM pieces WHERE file = ?", {encode(id)}));
      return make_room();
    });
  if (!status) switch_off(status.error());
  filled_ = true;

  lock.lock();
  queued_bytes_ -= bytes;
  forgetting_.clear();
  scheduled_ = false;
  if (!off_ && (!to_put_.empty() || !to_forget_.empty())) schedule();
}

Status DiskCache::make_room() {
  for (;;) {
    uint64_t used = 0;
    TRY(writer_->query(
        "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, "
        "pragma_freelist_count, pragma_page_size WHERE EXISTS (SELECT 1 FROM pieces)",
        {}, [&](const Database::Row& row) { return used = row.number(0), Status(); }));
    if (used <= capacity_) return {};
    TRY(writer_->run(
        "DELETE FROM pieces WHERE rowid IN (SELECT rowid FROM pieces ORDER BY rowid LIMIT 16)"));
  }
}

// The file goes too: it may be damaged, fill the disk, or hold what should have been forgotten.
void DiskCache::switch_off(const Error& error) {
  if (off_.exchange(true)) return;
  spdlog::warn("going on without the disk cache: {}", error.message);
  for (const char* suffix : {"", "-wal", "-shm"}) ::unlink((path_ + suffix).c_str());
}

}  // namespace hermitfs
