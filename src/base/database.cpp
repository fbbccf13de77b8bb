#include "base/database.h"

#include <fcntl.h>
#include <sqlite3.h>

#include <cstdio>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs {

int64_t Database::Row::number(int column) const { return sqlite3_column_int64(statement_, column); }

std::string_view Database::Row::bytes(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {data, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

Result<Database> Database::open(const std::string& path,
                                std::initializer_list<const char*> migrations,
                                const char* pragmas) {
  // SQLite's busy timeout does not cover switching a new file to WAL mode, so openers take a lock.
  const UniqueFd lock = TRY(open_locked(path + "-opening", O_RDWR | O_CREAT));
  Database database = TRY(connect(path, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE));
  TRY(database.run_script(pragmas));
  TRY(database.run("PRAGMA journal_mode = WAL"));
  TRY(database.migrate(migrations));
  return database;
}

Result<Database> Database::connect(const std::string& path, int flags) {
  Database database;
  database.path_ = path;
  sqlite3* handle = nullptr;
  const int opened = sqlite3_open_v2(path.c_str(), &handle, flags, nullptr);
  database.handle_.reset(handle, sqlite3_close_v2);
  if (opened != SQLITE_OK) return database.last_error();
  sqlite3_busy_timeout(handle, 60'000);
  return database;
}

Status Database::check(const std::string& path) {
  if (!path_exists(path)) return {};
  Database database = TRY(connect(path, SQLITE_OPEN_READONLY));
  return database.query("PRAGMA quick_check(1)", {}, [&](const Row& row) -> Status {
    if (row.bytes(0) == "ok") return {};
    return Error{kDamaged, printable(path) + " is damaged"};
  });
}

Result<std::string> Database::set_aside(const std::string& path) {
  const std::string aside = damaged_path(path);
  // The log goes first: left behind by a crash, it would be played into the new file.
  for (const char* suffix : {"-wal", "-shm", ""}) {
    if (::rename((path + suffix).c_str(), (aside + suffix).c_str()) != 0 && errno != ENOENT)
      return os_error(printable(path));
  }
  return aside;
}

Status Database::migrate(std::initializer_list<const char*> migrations) {
  size_t format = 0;
  TRY(query("PRAGMA user_version", {}, [&](const Row& row) {
    format = row.number(0);
    return Status();
  }));
  if (format > migrations.size())
    return Error{EPROTO, path_ + " was written by a later hermitfs; upgrade this one"};
  if (format == migrations.size()) return {};
  return transact([&]() -> Status {
    for (const auto* step = migrations.begin() + format; step != migrations.end(); ++step)
      TRY(run_script(*step));
    return run("PRAGMA user_version = " + std::to_string(migrations.size()));
  });
}

Status Database::run_script(const char* sql) {
  if (sqlite3_exec(handle_.get(), sql, nullptr, nullptr, nullptr) != SQLITE_OK) return last_error();
  return {};
}

Error Database::last_error() const {
  const int code = sqlite3_errcode(handle_.get());
  if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB)
    return Error{kDamaged, printable(path_) + " is damaged"};
  return Error{code == SQLITE_FULL ? ENOSPC : EIO, sqlite3_errmsg(handle_.get())}.within(path_);
}

Status Database::run(std::string_view sql, Values values) {
  return query(sql, values, [](const Row&) { return Status(); });
}

Status Database::query(std::string_view sql, Values values,
                       const std::function<Status(const Row&)>& each) {
  auto cached = statements_.find(sql);
  if (cached == statements_.end()) {
    sqlite3_stmt* prepared = nullptr;
    if (sqlite3_prepare_v2(handle_.get(), sql.data(), static_cast<int>(sql.size()), &prepared,
                           nullptr) != SQLITE_OK)
      return last_error();
    cached =
        statements_.emplace(sql, std::shared_ptr<sqlite3_stmt>(prepared, sqlite3_finalize)).first;
  }
  const std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_reset)> statement(cached->second.get(),
                                                                          sqlite3_reset);
  int index = 0;
  for (const Value& value : values) {
    if (const auto* bytes = std::get_if<std::string_view>(&value))
      sqlite3_bind_blob64(statement.get(), ++index, bytes->empty() ? "" : bytes->data(),
                          bytes->size(), SQLITE_STATIC);
    else
      sqlite3_bind_int64(statement.get(), ++index, std::get<int64_t>(value));
  }
  for (;;) {
    const int stepped = sqlite3_step(statement.get());
    if (stepped == SQLITE_DONE) return {};
    if (stepped != SQLITE_ROW) return last_error();
    TRY(each(Row(statement.get())));
  }
}

Status Database::transact(const std::function<Status()>& work) {
  TRY(run("BEGIN IMMEDIATE"));
  Status status = work();
  if (status) status = run("COMMIT");
  if (!status) std::ignore = run("ROLLBACK");
  return status;
}

}  // namespace hermitfs
