#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "base/codec.h"
#include "base/database.h"
#include "base/mutex.h"

namespace hermitfs::history {

// A history's SQLite file, for any number of threads and processes. A transaction never waits for
// the disk: a thread of this object flushes it within a second.
class Tables {
 public:
  using Row = Database::Row;
  using Values = Database::Values;

  // Makes the file if it is missing.
  static Result<std::unique_ptr<Tables>> open(const std::string& path);
  ~Tables();

  // Commits if `work` succeeds. Within another transaction it is a part of that one.
  Status transact(const std::function<Status()>& work);
  // `work` only reads, and sees no change that another process makes meanwhile.
  Status read_consistently(const std::function<Status()>& work);

  Status run(std::string_view sql, Values values = {});
  // Returns the new row's id.
  Result<int64_t> insert(std::string_view sql, Values values);
  Status query(std::string_view sql, Values values, const std::function<Status(const Row&)>& each);
  // The first column of the last row; 0 if there is none.
  Result<int64_t> number(std::string_view sql, Values values = {});
  template <class Record>
  Result<std::optional<Record>> record(std::string_view sql, Values values) {
    std::optional<Record> found;
    TRY(query(sql, values, [&](const Row& row) -> Status {
      found = TRY(record_in<Record>(row, 0));
      return {};
    }));
    return found;
  }

  // These two give kDamaged for a column that holds something else.
  template <class Record>
  Result<Record> record_in(const Row& row, int column) const {
    Result<Record> record = decode<Record>(row.bytes(column));
    if (!record) return damaged();
    return record;
  }
  Result<RelPath> path_in(const Row& row, int column) const;

  // What the file's tables take, without its free pages.
  Result<uint64_t> used_bytes();
  // Returns once all that was committed is on the disk.
  Status flush();

  // A file that exists once damage was found in the tables at `path`.
  static std::string damage_marker(const std::string& path) { return path + "-damaged"; }

 private:
  Tables(std::string path, Database database)
      : path_(std::move(path)), database_(std::move(database)) {}
  Error damaged() const;
  Status noting_damage(Status status) const;
  void flush_soon();
  void flush_in_background();
  Status shrink();

  const std::string path_;

  // Held for a whole transaction, whose statements take it again. It guards the next two.
  std::recursive_mutex mutex_;
  Database database_;
  bool in_transaction_ = false;

  Mutex flusher_mutex_;
  std::condition_variable flusher_woken_;
  bool unflushed_ GUARDED_BY(flusher_mutex_) = false;
  bool closing_ GUARDED_BY(flusher_mutex_) = false;
  std::thread flusher_;  // starts with the first commit
};

}  // namespace hermitfs::history
