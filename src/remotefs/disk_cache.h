#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/database.h"
#include "base/mutex.h"
#include "base/worker.h"
#include "tree/attr.h"

namespace hermitfs {

// File content that outlives a mount, for one sandbox; the oldest blocks give way to the capacity.
// It is only ever a saving. Each block has a checksum; a damaged file is set aside for a new one,
// and after any other trouble the cache switches itself off. Any thread may call.
class DiskCache {
 public:
  static constexpr uint64_t kCapacity = 1 << 30;

  struct Key {
    FileId id;  // the sandbox's own
    Stamp stamp;
    uint64_t index = 0;
  };

  // Off from the start if `folder` is empty.
  explicit DiskCache(const std::string& folder, uint64_t capacity = kCapacity);

  // These three may read the disk. Only get() checks the content.
  bool has_all(const FileId& id, const Stamp& stamp);
  bool has(const Key& key);
  std::optional<std::string> get(const Key& key);

  // These two never wait. Only content with a settled stamp may be put.
  void put(const Key& key, const std::string& data);
  void forget(const FileId& id);
  // Waits until the disk has caught up so far that put() will keep several MiB more. False if the
  // cache is off.
  bool await_room();

  // A sentence for each damaged file that was set aside.
  std::vector<std::string> damage();

 private:
  struct Unwritten {
    Stamp stamp;
    std::string data;
  };
  using Queue = std::map<std::pair<FileId, uint64_t>, Unwritten>;  // by file and index

  const std::string* find_unwritten(const Key& key) const REQUIRES(mutex_);
  void select(const char* sql, const Key& key,
              const std::function<Status(const Database::Row&)>& each);
  void schedule() REQUIRES(mutex_);
  void write_out();
  Status connect(std::optional<Database>& database) const;
  Status make_room();
  void fail(const Error& error);
  void set_aside();

  const std::string path_;
  const uint64_t capacity_;
  std::atomic<bool> off_;
  std::atomic<bool> filled_;  // false while there is certainly nothing to find

  Mutex mutex_;
  std::condition_variable written_;
  Queue to_put_ GUARDED_BY(mutex_);
  std::shared_ptr<const Queue> putting_ GUARDED_BY(mutex_);  // null between transactions
  size_t queued_bytes_ GUARDED_BY(mutex_) = 0;
  std::unordered_set<FileId> to_forget_ GUARDED_BY(mutex_);
  std::unordered_set<FileId> forgetting_ GUARDED_BY(mutex_);
  bool scheduled_ GUARDED_BY(mutex_) = false;
  std::vector<std::string> damage_ GUARDED_BY(mutex_);

  Mutex reader_mutex_;
  std::optional<Database> reader_ GUARDED_BY(reader_mutex_);
  std::optional<Database> writer_;  // the worker's alone
  Worker worker_;
};

}  // namespace hermitfs
