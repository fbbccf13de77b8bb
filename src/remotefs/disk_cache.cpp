#include "remotefs/disk_cache.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "base/clock.h"
#include "base/codec.h"
#include "base/digest.h"
#include "base/maps.h"
#include "base/text.h"
#include "wire/protocol.h"

namespace hermitfs {
namespace {

// Past this the disk is slower than the link, and blocks go unsaved.
constexpr size_t kMaxQueuedBytes = 24 << 20;
constexpr size_t kQueuedBlockWeight = 160;
// The writer waits this long, so that one transaction takes many blocks.
constexpr auto kGatherTime = 30ms;
// Lowers the writer's priority below that of readers who wait for the link.
constexpr int kWriterNiceness = 10;

constexpr const char* kPiecesSchema =
    "CREATE TABLE pieces (file BLOB, piece INTEGER, stamp BLOB, data BLOB, UNIQUE (file, piece))";
// The first format's blocks cannot be checked, so they go.
constexpr const char* kCheckedPiecesSchema =
    "DROP TABLE pieces;"
    "CREATE TABLE pieces (file BLOB, piece INTEGER, stamp BLOB, checksum INTEGER, data BLOB,"
    " UNIQUE (file, piece))";
// Large pages take an eighth of the system calls. The log is folded in at 16 MiB.
constexpr const char* kCachePragmas =
    "PRAGMA page_size = 32768; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 512;"
    "PRAGMA journal_size_limit = 16777216; PRAGMA secure_delete = FAST";

// The checksum covers the key too, so that a damaged index cannot lead to another block.
int64_t checksum_of(const DiskCache::Key& key, std::string_view data) {
  const std::string place = encode(key.id) + encode(key.stamp) + std::to_string(key.index);
  return static_cast<int64_t>(Digest::of(place).low ^ Digest::of(data).high);
}

}  // namespace

DiskCache::DiskCache(const std::string& folder, uint64_t capacity)
    : path_(folder + "/content.db"),
      capacity_(capacity),
      off_(folder.empty()),
      filled_(::access(path_.c_str(), F_OK) == 0) {}

Status DiskCache::connect(std::optional<Database>& database) const {
  if (database) return {};
  database = TRY(Database::open(path_, {kPiecesSchema, kCheckedPiecesSchema}, kCachePragmas));
  return {};
}

const std::string* DiskCache::find_unwritten(const Key& key) const {
  if (to_forget_.contains(key.id) || forgetting_.contains(key.id)) return nullptr;
  const std::pair place(key.id, key.index);
  const Unwritten* block = find_ptr(to_put_, place);
  if (block == nullptr && putting_) block = find_ptr(*putting_, place);
  return block != nullptr && block->stamp == key.stamp ? &block->data : nullptr;
}

// Like the next two, this looks at the queue first, since blocks move from there to the disk.
bool DiskCache::has_all(const FileId& id, const Stamp& stamp) {
  if (stamp.size > capacity_) return false;
  std::vector<bool> found((stamp.size + kPieceSize - 1) / kPieceSize);
  Lock lock(mutex_);
  for (uint64_t index = 0; index < found.size(); ++index)
    found[index] = find_unwritten({id, stamp, index}) != nullptr;
  lock.unlock();
  select("SELECT piece FROM pieces WHERE file = ? AND piece >= ? AND stamp = ?", {id, stamp, 0},
         [&](const Database::Row& row) {
           if (const uint64_t index = row.number(0); index < found.size()) found[index] = true;
           return Status();
         });
  return std::ranges::count(found, false) == 0;
}

bool DiskCache::has(const Key& key) {
  if (const Lock lock(mutex_); find_unwritten(key) != nullptr) return true;
  bool found = false;
  select("SELECT 1 FROM pieces WHERE file = ? AND piece = ? AND stamp = ?", key,
         [&](const Database::Row&) { return found = true, Status(); });
  return found;
}

std::optional<std::string> DiskCache::get(const Key& key) {
  {
    const Lock lock(mutex_);
    if (const std::string* unwritten = find_unwritten(key)) return *unwritten;
  }
  std::optional<std::string> data;
  select("SELECT checksum, data FROM pieces WHERE file = ? AND piece = ? AND stamp = ?", key,
         [&](const Database::Row& row) -> Status {
           if (row.number(0) != checksum_of(key, row.bytes(1))) return Error{kDamaged, {}};
           data = row.bytes(1);
           return {};
         });
  return data;
}

void DiskCache::select(const char* sql, const Key& key,
                       const std::function<Status(const Database::Row&)>& each) {
  if (off_ || !filled_) return;
  {
    const Lock lock(mutex_);
    if (to_forget_.contains(key.id) || forgetting_.contains(key.id)) return;
  }
  const Lock lock(reader_mutex_);
  Status status = connect(reader_);
  if (status)
    status = reader_->query(
        sql, {encode(key.id), static_cast<int64_t>(key.index), encode(key.stamp)}, each);
  if (!status) fail(status.error());
}

void DiskCache::put(const Key& key, const std::string& data) {
  const Lock lock(mutex_);
  if (off_ || queued_bytes_ > kMaxQueuedBytes) return;
  to_put_.insert_or_assign({key.id, key.index}, Unwritten{key.stamp, data});
  queued_bytes_ += data.size() + kQueuedBlockWeight;
  schedule();
}

bool DiskCache::await_room() {
  Lock lock(mutex_);
  while (!off_ && scheduled_ && queued_bytes_ > kMaxQueuedBytes / 2) written_.wait(lock);
  return !off_;
}

void DiskCache::forget(const FileId& id) {
  const Lock lock(mutex_);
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
  Lock lock(mutex_);
  const auto blocks = putting_ = std::make_shared<const Queue>(std::exchange(to_put_, {}));
  const size_t bytes = queued_bytes_;
  const auto forgotten = forgetting_ = std::exchange(to_forget_, {});
  lock.unlock();

  // Forgetting comes last, since it may be meant for a block of this very batch.
  Status status = connect(writer_);
  if (status)
    status = writer_->transact([&]() -> Status {
      for (const auto& [place, block] : *blocks) {
        const Key key{place.first, block.stamp, place.second};
        TRY(writer_->run("INSERT OR REPLACE INTO pieces VALUES (?, ?, ?, ?, ?)",
                         {encode(key.id), static_cast<int64_t>(key.index), encode(key.stamp),
                          checksum_of(key, block.data), block.data}));
      }
      for (const FileId& id : forgotten)
        TRY(writer_->run("DELETE FROM pieces WHERE file = ?", {encode(id)}));
      return make_room();
    });
  if (!status) fail(status.error());
  filled_ = true;

  lock.lock();
  queued_bytes_ -= bytes;
  putting_.reset();
  forgetting_.clear();
  scheduled_ = false;
  written_.notify_all();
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

void DiskCache::fail(const Error& error) {
  if (off_.exchange(true)) return;
  if (error.code == kDamaged) return worker_.post([this] { set_aside(); });
  spdlog::warn("going on without the disk cache: {}", error.message);
  // The file goes too: it may fill the disk, or hold what should have been forgotten.
  for (const char* suffix : {"", "-wal", "-shm"}) ::unlink((path_ + suffix).c_str());
}

void DiskCache::set_aside() {
  const Lock reading(reader_mutex_);
  reader_.reset();
  writer_.reset();
  const Result<std::string> aside = Database::set_aside(path_);
  const std::string text =
      "the content cache was damaged, so files are fetched again; " +
      (aside ? "it is set aside as " + printable(*aside) + ", which may be deleted"
             : aside.error().message);
  spdlog::warn("{}", text);
  const Lock lock(mutex_);
  damage_.push_back(text);
  filled_ = false;
  off_ = !aside || damage_.size() > 1;  // a disk that damages one after another is not to be used
}

std::vector<std::string> DiskCache::damage() {
  const Lock lock(mutex_);
  return damage_;
}

}  // namespace hermitfs
