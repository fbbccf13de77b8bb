#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "base/damage.h"
#include "base/result.h"

struct sqlite3;
struct sqlite3_stmt;

namespace hermitfs {

// A versioned SQLite file in WAL mode. One thread at a time may use an object.
class Database {
 public:
  // Strings are bound as blobs, since names are bytes: compare them with parameters, not literals.
  using Value = std::variant<int64_t, std::string_view>;
  using Values = std::initializer_list<Value>;

  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t number(int column) const;
    // Valid until the next row.
    std::string_view bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };

  // `migrations[n]` is the SQL that turns format n into format n + 1, and an empty file is format
  // 0. A file in a later format than the last is refused. `pragmas` run before the file is touched.
  static Result<Database> open(const std::string& path,
                               std::initializer_list<const char*> migrations,
                               const char* pragmas = "");

  // Reads the whole file, if there is one, and changes nothing. kDamaged if SQLite finds a fault.
  static Status check(const std::string& path);
  // Renames a damaged file and its write-ahead log, so that the next open() starts an empty one.
  // Returns the new name. Nobody may have the file open.
  static Result<std::string> set_aside(const std::string& path);

  // Each runs one statement, which is prepared on first use and cached.
  Status run(std::string_view sql, Values values = {});
  Status query(std::string_view sql, Values values, const std::function<Status(const Row&)>& each);
  // Commits if `work` succeeds, and rolls back if not.
  Status transact(const std::function<Status()>& work);

 private:
  static Result<Database> connect(const std::string& path, int flags);
  Error last_error() const;
  Status run_script(const char* sql);
  Status migrate(std::initializer_list<const char*> migrations);

  std::string path_;
  std::shared_ptr<sqlite3> handle_;
  std::map<std::string, std::shared_ptr<sqlite3_stmt>, std::less<>> statements_;
};

}  // namespace hermitfs
