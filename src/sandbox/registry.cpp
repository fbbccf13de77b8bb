// Each record is stored twice, with a checksum: in a row of registry.db, and in a file in the
// sandbox's state folder. A damaged registry is rebuilt from whichever of the two is left.

#include "sandbox/registry.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "base/codec.h"
#include "base/digest.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "sandbox/locks.h"
#include "sandbox/recorded_settings.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

// The time of last use has a column of its own, since mounts write it without the record's lock.
constexpr const char* kRegistryFormat1 = R"(
  CREATE TABLE sandboxes (source BLOB PRIMARY KEY, id BLOB, used INTEGER, record BLOB);
  CREATE TABLE archives (path BLOB PRIMARY KEY, source BLOB);
)";
constexpr std::string_view kSelectRecords = "SELECT source, id, used, record FROM sandboxes";
constexpr std::string_view kSelectArchives = "SELECT path, source FROM archives";

constexpr const char* kRecordCopyName = "/record";
constexpr size_t kMaxRecordSize = 16 << 20;

// A record's checksum leads it as field 100 with a length of 32, which decoding skips.
constexpr std::string_view kChecksumTag = "\xa2\x06\x20";
constexpr size_t kChecksumFieldSize = kChecksumTag.size() + 32;

std::string with_checksum(std::string_view body) {
  return fmt::format("{}{}{}", kChecksumTag, Digest::of(body).hex(), body);
}

Error damaged_registry(std::string_view fault) {
  return {kDamaged, fmt::format("the registry of sandboxes is damaged ({})", fault)};
}

// The id becomes part of paths that forget() deletes, so it must not hold a slash or dots.
bool is_valid_id(const std::string& id) {
  return !id.empty() &&
         std::ranges::all_of(id, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
}

// Records of hermitfs 0.1 have no checksum, so they only have to make sense.
std::optional<SandboxRecord> decode_record(std::string_view bytes) {
  Result<SandboxRecord> record = decode<SandboxRecord>(bytes);
  if (!record || !is_valid_id(record->id)) return std::nullopt;
  const bool valid = bytes.starts_with(kChecksumTag)
                         ? bytes == with_checksum(bytes.substr(kChecksumFieldSize))
                         : record->state >= SandboxRecord::State::kPending &&
                               record->state <= SandboxRecord::State::kRemovingPending &&
                               static_cast<bool>(recorded_settings(*record));
  return valid ? std::optional(std::move(*record)) : std::nullopt;
}

// `row` is one of kSelectRecords.
std::optional<SandboxRecord> record_in_row(const Database::Row& row) {
  std::optional<SandboxRecord> record = decode_record(row.bytes(3));
  if (!record || record->source != row.bytes(0) || record->id != row.bytes(1)) return std::nullopt;
  record->used_s = row.number(2);
  return record;
}

Result<std::vector<SandboxRecord>> read_records(Database& database,
                                                std::string_view clause = "ORDER BY source",
                                                Database::Values values = {}) {
  std::vector<SandboxRecord> records;
  const auto add = [&](const Database::Row& row) -> Status {
    std::optional<SandboxRecord> record = record_in_row(row);
    if (!record) return damaged_registry("a record cannot be read");
    records.push_back(std::move(*record));
    return {};
  };
  TRY(database.query(fmt::format("{} {}", kSelectRecords, clause), values, add));
  return records;
}

// The entries of a folder in the state home, in order.
Result<std::set<std::filesystem::path>> entries_of_state(const char* folder) {
  const auto paths = list_folder(TRY(state_home_path()) + "/" + folder);
  return std::set(paths.begin(), paths.end());
}

std::optional<SandboxRecord> read_copy(const std::filesystem::path& state_folder) {
  const Result<std::string> bytes =
      read_file(state_folder.string() + kRecordCopyName, kMaxRecordSize);
  if (!bytes || !bytes->starts_with(kChecksumTag)) return std::nullopt;
  std::optional<SandboxRecord> record = decode_record(*bytes);
  return record && record->id == state_folder.filename() ? record : std::nullopt;
}

// Needs no rename or fsync: the row is durable already, and the checksum reveals a torn copy.
Status write_copy(const SandboxRecord& record) {
  const std::string path = TRY(record.state_folder()) + kRecordCopyName;
  const std::string bytes = with_checksum(encode(record));
  const UniqueFd file =
      TRY(own_fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), path));
  TRY(write_at(file.get(), 0, bytes));
  return check_call(::ftruncate(file.get(), static_cast<off_t>(bytes.size())), path);
}

Status write_record(Database& database, const SandboxRecord& record) {
  TRY(
      database.run("INSERT INTO sandboxes VALUES (?1, ?2, ?3, ?4) "
                   "ON CONFLICT DO UPDATE SET id = ?2, used = max(used, ?3), record = ?4",
                   {record.source, record.id, record.used_s, with_checksum(encode(record))}));
  return write_copy(record);
}

Status write_archive(Database& database, const std::string& path, const std::string& source) {
  return database.run("INSERT OR REPLACE INTO archives VALUES (?, ?)", {path, source});
}

Result<Database> connect_registry(const std::string& path) {
  return Database::open(path, {kRegistryFormat1}, "PRAGMA synchronous = FULL");
}

bool is_empty_or_absent(const std::string& path) {
  struct stat file {};
  return ::stat(path.c_str(), &file) == 0 ? file.st_size == 0 : errno == ENOENT;
}

// SQLite reports a changed byte in its header or schema as if the statement were at fault.
bool is_schema_error(const Error& error) {
  return std::ranges::any_of(
      std::array{"no such table", "no such column", "already exists", "unsupported file format"},
      [&](const char* words) { return error.message.find(words) != std::string::npos; });
}

Result<Database> open_and_verify(const std::string& path) {
  const auto folders = TRY(entries_of_state("sandboxes"));
  if (!folders.empty() && is_empty_or_absent(path))
    return damaged_registry("its file is empty or missing");
  Database database = TRY(connect_registry(path));
  // Unlike Database::check(), this compares the index of sources with the rows.
  TRY(database.query("PRAGMA integrity_check(1)", {}, [](const Database::Row& row) {
    return row.bytes(0) == "ok" ? Status() : damaged_registry("its pages do not fit together");
  }));
  TRY(database.run(kSelectArchives));

  std::set<std::string> sources;
  std::set<std::string> ids;
  for (const SandboxRecord& record : TRY(read_records(database))) {
    sources.insert(record.source);
    ids.insert(record.id);
  }
  // SQLite drops a damaged write-ahead log without a word, and the latest rows with it.
  for (const std::filesystem::path& folder : folders) {
    if (ids.contains(folder.filename())) continue;
    if (const auto copy = read_copy(folder); copy && !sources.contains(copy->source))
      return damaged_registry("a record is missing");
  }
  return database;
}

// Reads all of it. kDamaged if the file or a row is invalid, or a record with a copy has no row.
Result<Database> open_registry_file(const std::string& path) {
  Result<Database> database = open_and_verify(path);
  if (!database && is_schema_error(database.error()))
    return damaged_registry("its tables are not as they were made");
  return database;
}

struct SalvagedRegistry {
  std::map<std::string, SandboxRecord> records;  // by source
  std::map<std::string, std::string> archives;   // each path's source
  std::vector<std::string> unreadable;           // the sources of rows that are invalid
};

// A copy wins over a row, which may have fallen back to an earlier state. A row without a checksum
// was written by a hermitfs that keeps no copies, so it is the later one.
void salvage_rows(Database& database, SalvagedRegistry& salvaged) {
  std::ignore = database.query(kSelectRecords, {}, [&](const Database::Row& row) {
    const std::string source(row.bytes(0));
    const std::optional<SandboxRecord> record = record_in_row(row);
    const bool copied = salvaged.records.contains(source);
    if (record && (!copied || !row.bytes(3).starts_with(kChecksumTag)))
      salvaged.records[source] = *record;
    else if (!copied)
      salvaged.unreadable.push_back(printable(source));
    return Status();
  });
  std::ignore = database.query(kSelectArchives, {}, [&](const Database::Row& row) {
    salvaged.archives.emplace(row.bytes(0), row.bytes(1));
    return Status();
  });
}

Result<SalvagedRegistry> salvage_registry(const std::string& path) {
  SalvagedRegistry salvaged;
  for (const std::filesystem::path& folder : TRY(entries_of_state("sandboxes")))
    if (const auto copy = read_copy(folder)) {
      SandboxRecord& kept = salvaged.records[copy->source];
      if (copy->created_s >= kept.created_s) kept = *copy;
    }
  if (!is_empty_or_absent(path))
    if (auto damaged = connect_registry(path)) salvage_rows(*damaged, salvaged);

  for (const std::filesystem::path& archive : TRY(entries_of_state("saved"))) {
    const std::string name = archive.filename();
    if (!name.ends_with(".tar.zst")) continue;
    const auto owner = std::ranges::find_if(
        salvaged.records, [&](const auto& entry) { return name.starts_with(entry.second.id); });
    salvaged.archives.emplace(archive, owner == salvaged.records.end() ? "unknown" : owner->first);
  }
  return salvaged;
}

Result<std::vector<std::string>> describe_unrecorded(Database& database) {
  auto folders = TRY(entries_of_state("sandboxes"));
  for (const SandboxRecord& record : TRY(read_records(database)))
    folders.erase(TRY(record.state_path()));
  std::vector<std::string> sentences;
  sentences.reserve(folders.size());
  for (const std::filesystem::path& folder : folders) {
    const std::string id = printable(folder.filename().string());
    sentences.push_back(
        fmt::format("the sandbox {} has lost its record. {}. Its state, with any undo steps, stays "
                    "in {} until you delete that",
                    id, advice_for_unrecorded(id), printable(folder.string())));
  }
  return sentences;
}

// Sets the damaged file aside, and makes a new one from the valid copies and rows. It deletes
// nothing, and tells `notify` what happened.
Result<Database> rebuild_registry_file(const std::string& path, const Notify& notify) {
  SalvagedRegistry salvaged = TRY(salvage_registry(path));
  for (auto& [source, record] : salvaged.records) {
    // A copy does not know the last use, and `prune` must not take the sandbox for idle.
    record.used_s = seconds_of(wall_time_now());
    // Before the file goes, so that a rebuild that is cut short can be done again.
    TRY(write_copy(record));
  }
  const bool existed = path_exists(path);
  const std::string aside = TRY(Database::set_aside(path));
  Database database = TRY(connect_registry(path));
  TRY(database.transact([&]() -> Status {
    for (const auto& [source, record] : salvaged.records) TRY(write_record(database, record));
    for (const auto& [archive, source] : salvaged.archives)
      TRY(write_archive(database, archive, source));
    return {};
  }));

  notify(
      fmt::format("the registry of sandboxes was {}. A new one holds the {} that could be "
                  "recovered, and nothing was deleted",
                  existed ? "damaged, and is set aside as " + printable(aside) : "missing",
                  count_of(salvaged.records.size(), "record")));
  for (const std::string& source : salvaged.unreadable)
    notify(fmt::format("the record of {} could not be recovered", source));
  for (const std::string& sentence : TRY(describe_unrecorded(database))) notify(sentence);
  return database;
}

Result<std::string> registry_path() { return TRY(state_home()) + "/registry.db"; }

// SQLite's own locks cover neither the records' copies nor a file that is being set aside.
Result<UniqueFd> lock_registry(const std::string& registry) {
  return open_locked(registry + "-lock", O_RDWR | O_CREAT);
}

}  // namespace

template <class Work>
std::invoke_result_t<Work, Database&> Registry::use(Work work, const Notify& notify) {
  const UniqueFd lock = TRY(lock_registry(path_));
  if (!database_ || inode_at(path_) != inode_) {
    database_.reset();
    Result<Database> opened = open_registry_file(path_);
    if (opened.code() != kDamaged) database_.emplace(TRY(std::move(opened)));
    inode_ = inode_at(path_);
  }
  if (database_)
    if (auto outcome = work(*database_); outcome.code() != kDamaged) return outcome;

  database_.reset();
  const Notify log = [](const std::string& text) { spdlog::warn("{}", text); };
  Database& rebuilt = database_.emplace(TRY(rebuild_registry_file(path_, notify ? notify : log)));
  inode_ = inode_at(path_);
  return work(rebuilt);
}

Result<Registry> Registry::open(const Notify& notify) {
  Registry registry(TRY(registry_path()));
  TRY(registry.use([](Database&) { return Status(); }, notify));
  return registry;
}

Status Registry::check() {
  const std::string path = TRY(registry_path());
  const UniqueFd lock = TRY(lock_registry(path));
  const Result<Database> opened = open_registry_file(path);
  if (opened.code() == kDamaged) return Error{kDamaged, printable(path) + " is damaged"};
  return opened ? Status() : opened.error();
}

Result<std::optional<SandboxRecord>> Registry::find(const std::string& source) {
  const std::vector<SandboxRecord> records = TRY(use(
      [&](Database& database) { return read_records(database, "WHERE source = ?", {source}); }));
  return records.empty() ? std::nullopt : std::optional(records.front());
}

Result<std::vector<SandboxRecord>> Registry::all() {
  return use([](Database& database) { return read_records(database); });
}

Result<std::vector<std::string>> Registry::unrecorded() { return use(describe_unrecorded); }

Status Registry::store(const SandboxRecord& record) {
  return use([&](Database& database) { return write_record(database, record); });
}

Status Registry::touch(const SandboxRecord& record) {
  return use([&](Database& database) {
    return database.run("UPDATE sandboxes SET used = ? WHERE source = ? AND id = ?",
                        {seconds_of(wall_time_now()), record.source, record.id});
  });
}

Status Registry::forget(const SandboxRecord& record) {
  TRY(remove_tree(TRY(cache_home_path()) + "/sandboxes/" + record.id));
  TRY(remove_tree(TRY(record.state_path())));
  return use([&](Database& database) {
    return database.run("DELETE FROM sandboxes WHERE source = ? AND id = ?",
                        {record.source, record.id});
  });
}

Result<bool> Registry::is_mounted(const SandboxRecord& record) {
  return !TRY(mountpoints_of(record)).empty();
}

Result<std::string> Registry::reserve_archive(const SandboxRecord& record) {
  std::string path = fmt::format("{}/{}.tar.zst", TRY(state_home("saved")), record.id);
  TRY(use([&](Database& database) { return write_archive(database, path, record.source); }));
  return path;
}

Result<std::vector<SavedWork>> Registry::saved_work() {
  return use([](Database& database) -> Result<std::vector<SavedWork>> {
    std::vector<SavedWork> archives;
    TRY(database.query(kSelectArchives, {}, [&](const Database::Row& row) {
      const std::string path(row.bytes(0));
      if (struct stat file{}; ::stat(path.c_str(), &file) == 0)
        archives.push_back({std::string(row.bytes(1)), path, time_from_seconds(file.st_mtime)});
      return Status();
    }));
    std::ranges::stable_sort(archives, {}, &SavedWork::time);
    return archives;
  });
}

}  // namespace hermitfs
