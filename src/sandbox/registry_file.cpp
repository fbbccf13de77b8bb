#include "sandbox/registry_file.h"

#include <fcntl.h>
#include <fmt/format.h>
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
#include "sandbox/recorded_settings.h"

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
constexpr size_t kLargestRecord = 16 << 20;

// A record's checksum leads it as field 100 with a length of 32, which decoding skips.
constexpr std::string_view kChecksumTag = "\xa2\x06\x20";
constexpr size_t kChecksumFieldSize = kChecksumTag.size() + 32;

std::string with_checksum(std::string_view body) {
  return fmt::format("{}{}{}", kChecksumTag, Digest::of(body).hex(), body);
}

Error damaged_registry(std::string_view fault) {
  return {kDamaged, fmt::format("the registry of sandboxes is damaged ({})", fault)};
}

// The id names folders that are deleted along with the record.
bool is_sound_id(const std::string& id) {
  return !id.empty() &&
         std::ranges::all_of(id, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
}

// Records of hermitfs 0.1 have no checksum, so they only have to make sense.
std::optional<SandboxRecord> decode_record(std::string_view bytes) {
  Result<SandboxRecord> record = decode<SandboxRecord>(bytes);
  if (!record || !is_sound_id(record->id)) return std::nullopt;
  const bool sound = bytes.starts_with(kChecksumTag)
                         ? bytes == with_checksum(bytes.substr(kChecksumFieldSize))
                         : record->state >= SandboxRecord::State::kPending &&
                               record->state <= SandboxRecord::State::kRemovingPending &&
                               static_cast<bool>(recorded_settings(*record));
  return sound ? std::optional(std::move(*record)) : std::nullopt;
}

// `row` is one of kSelectRecords.
std::optional<SandboxRecord> record_in_row(const Database::Row& row) {
  std::optional<SandboxRecord> record = decode_record(row.bytes(3));
  if (!record || record->source != row.bytes(0) || record->id != row.bytes(1)) return std::nullopt;
  record->used_s = row.number(2);
  return record;
}

Result<std::vector<SandboxRecord>> select_records(Database& database, std::string_view clause,
                                                  Database::Values values) {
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
  std::set<std::filesystem::path> paths;
  std::error_code absent;
  for (const auto& entry :
       std::filesystem::directory_iterator(TRY(state_home_path()) + "/" + folder, absent))
    paths.insert(entry.path());
  return paths;
}

std::optional<SandboxRecord> read_copy(const std::filesystem::path& state_folder) {
  const Result<std::string> bytes =
      read_file(state_folder.string() + kRecordCopyName, kLargestRecord);
  if (!bytes || !bytes->starts_with(kChecksumTag)) return std::nullopt;
  std::optional<SandboxRecord> record = decode_record(*bytes);
  return record && record->id == state_folder.filename() ? record : std::nullopt;
}

// In place and with no flush: the checksum shows a torn copy, and the row is whole by then.
Status write_copy(const SandboxRecord& record) {
  const std::string path = TRY(record.state_folder()) + kRecordCopyName;
  const std::string bytes = with_checksum(encode(record));
  const UniqueFd file =
      TRY(own_fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), path));
  TRY(write_at(file.get(), 0, bytes));
  return check_call(::ftruncate(file.get(), static_cast<off_t>(bytes.size())), path);
}

Result<Database> connect_registry(const std::string& path) {
  return Database::open(path, {kRegistryFormat1}, "PRAGMA synchronous = FULL");
}

bool is_empty_or_absent(const std::string& path) {
  struct stat file {};
  return ::stat(path.c_str(), &file) == 0 ? file.st_size == 0 : errno == ENOENT;
}

// SQLite reports a changed byte in its header or schema as if the statement were at fault.
bool blames_schema(const Error& error) {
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

struct SalvagedRegistry {
  std::map<std::string, SandboxRecord> records;  // by source
  std::map<std::string, std::string> archives;   // each path's source
  std::vector<std::string> unreadable;           // the sources of rows that are not sound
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

}  // namespace

Result<Database> open_registry_file(const std::string& path) {
  Result<Database> database = open_and_verify(path);
  if (!database && blames_schema(database.error()))
    return damaged_registry("its tables are not as they were made");
  return database;
}

Result<std::vector<SandboxRecord>> read_records(Database& database) {
  return select_records(database, "ORDER BY source", {});
}

Result<std::optional<SandboxRecord>> read_record(Database& database, const std::string& source) {
  std::vector<SandboxRecord> records = TRY(select_records(database, "WHERE source = ?", {source}));
  if (records.empty()) return std::nullopt;
  return std::move(records.front());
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

Result<Database> rebuild_registry_file(const std::string& path, const Notify& notify) {
  SalvagedRegistry salvaged = TRY(salvage_registry(path));
  for (auto& [source, record] : salvaged.records) {
    // A copy does not know the last use, and `prune` must not take the sandbox for idle.
    record.used_s = seconds_of(wall_time_now());
    // Before the file goes, so that a rebuild that is cut short can be done again.
    TRY(write_copy(record));
  }
  const bool existed = ::access(path.c_str(), F_OK) == 0;
  const std::string aside = TRY(Database::set_aside(path));
  Database database = TRY(connect_registry(path));
  TRY(database.transact([&]() -> Status {
    for (const auto& [source, record] : salvaged.records) TRY(write_record(database, record));
    for (const auto& [archive, source] : salvaged.archives)
      TRY(write_archive(database, archive, source));
    return {};
  }));

  notify(fmt::format(
      "the registry of sandboxes was {}. A new one holds the {} that could be "
      "recovered, and nothing was deleted",
      existed ? "damaged, and is set aside as " + printable(aside) : "missing",
      salvaged.records.size() == 1 ? "1 record"
                                   : fmt::format("{} records", salvaged.records.size())));
  for (const std::string& source : salvaged.unreadable)
    notify(fmt::format("the record of {} could not be recovered", source));
  for (const std::string& sentence : TRY(describe_unrecorded(database))) notify(sentence);
  return database;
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

}  // namespace hermitfs
