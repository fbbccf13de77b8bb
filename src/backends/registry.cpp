#include "backends/registry.h"

#include <fmt/chrono.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "base/codec.h"
#include "base/process.h"
#include "base/text.h"
#include "base/xdg.h"

namespace hermitfs {
namespace {

// The time of last use has a column of its own, since mounts write it without the record's lock.
constexpr const char* kRegistryFormat1 = R"(
  CREATE TABLE sandboxes (source BLOB PRIMARY KEY, id BLOB, used INTEGER, record BLOB);
  CREATE TABLE archives (path BLOB PRIMARY KEY, source BLOB);
)";

std::string folder_of_sandbox(const SandboxRecord& record) { return "sandboxes/" + record.id; }

}  // namespace

// A local sandbox may have left folders that are closed, or deeper than any path can name. These
// two programs manage both, and follow no link.
Status delete_folder(const std::string& path) {
  if (::access(path.c_str(), F_OK) != 0) return {};
  TRY(run_program({{"chmod", "-R", "u+rwX", "--", path}}, {.timeout = 1h}));
  const Finished removal =
      TRY(run_program({{"rm", "-rf", "--one-file-system", "--", path}}, {.timeout = 1h}));
  if (removal.status == 0) return {};
  return Error{EIO, printable(removal.err.substr(0, removal.err.find('\n')))};
}

WallTime wall_time_now() {
  return std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
}

std::string format_time(WallTime time) {
  return fmt::format("{:%FT%TZ}", fmt::gmtime(seconds_of(time)));
}

std::string_view name_of(SandboxRecord::State state) {
  constexpr std::array kNames{"pending", "ready", "removing", "removing-pending"};
  return kNames.at(static_cast<size_t>(state));
}

Result<std::string> SandboxRecord::state_folder() const {
  return state_home(folder_of_sandbox(*this));
}

Result<std::string> SandboxRecord::cache_folder() const {
  return cache_home(folder_of_sandbox(*this));
}

Result<std::string> SandboxRecord::state_path() const {
  return TRY(state_home_path()) + "/" + folder_of_sandbox(*this);
}

Result<std::string> SandboxRecord::manifest_path() const {
  return TRY(state_folder()) + "/seed-manifest";
}

Result<Registry> Registry::open(Durability durability) {
  const char* pragma = durability == Durability::kCrash ? "PRAGMA synchronous = NORMAL"
                                                        : "PRAGMA synchronous = FULL";
  return Registry(
      TRY(Database::open(TRY(state_home()) + "/registry.db", {kRegistryFormat1}, pragma)));
}

Result<std::vector<SandboxRecord>> Registry::select(std::string_view sql, Database::Values values) {
  std::vector<SandboxRecord> records;
  TRY(database_.query(sql, values, [&](const Database::Row& row) -> Status {
    auto record = decode<SandboxRecord>(row.bytes(0));
    if (!record) return record.error().within("the registry of sandboxes is damaged");
    record->used_s = row.number(1);
    records.push_back(std::move(*record));
    return {};
  }));
  return records;
}

Result<std::optional<SandboxRecord>> Registry::find(const std::string& source) {
  auto records = TRY(select("SELECT record, used FROM sandboxes WHERE source = ?", {source}));
  if (records.empty()) return std::nullopt;
  return std::move(records.front());
}

Result<std::vector<SandboxRecord>> Registry::all() {
  return select("SELECT record, used FROM sandboxes ORDER BY source", {});
}

Status Registry::store(const SandboxRecord& record) {
  return database_.run(
      "INSERT INTO sandboxes VALUES (?1, ?2, ?3, ?4) "
      "ON CONFLICT DO UPDATE SET id = ?2, used = max(used, ?3), record = ?4",
      {record.source, record.id, record.used_s, encode(record)});
}

Status Registry::touch(const SandboxRecord& record) {
  return database_.run("UPDATE sandboxes SET used = ? WHERE source = ? AND id = ?",
                       {seconds_of(wall_time_now()), record.source, record.id});
}

Status Registry::forget(const SandboxRecord& record) {
  TRY(delete_folder(TRY(cache_home_path()) + "/" + folder_of_sandbox(record)));
  TRY(delete_folder(TRY(record.state_path())));
  return database_.run("DELETE FROM sandboxes WHERE source = ? AND id = ?",
                       {record.source, record.id});
}

Result<std::string> Registry::reserve_archive(const SandboxRecord& record) {
  std::string path = fmt::format("{}/{}.tar.zst", TRY(state_home("saved")), record.id);
  TRY(database_.run("INSERT OR REPLACE INTO archives VALUES (?, ?)", {path, record.source}));
  return path;
}

Result<std::vector<SavedWork>> Registry::saved_work() {
  std::vector<SavedWork> archives;
  TRY(database_.query("SELECT source, path FROM archives", {}, [&](const Database::Row& row) {
    const std::string path(row.bytes(1));
    if (struct stat file{}; ::stat(path.c_str(), &file) == 0)
      archives.push_back({std::string(row.bytes(0)), path, time_from_seconds(file.st_mtime)});
    return Status();
  }));
  std::ranges::stable_sort(archives, {}, &SavedWork::time);
  return archives;
}

}  // namespace hermitfs
