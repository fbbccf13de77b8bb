#include "sync/baseline.h"

#include <algorithm>

#include "base/codec.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kIntentsPerRecord = 1024;

struct IntentRecord {
  std::vector<Change> changes;
  HERMITFS_FIELDS(changes)
};

bool is_well_formed(const Change& change) {
  return change.to <= Role::kSandbox && !change.path.is_root();
}

// `sql` selects a path and an encoded entry.
Status read_entries(Database& database, const char* sql,
                    const std::function<void(const RelPath&, const BaselineEntry&)>& visit) {
  return database.query(sql, {}, [&](const Database::Row& row) -> Status {
    const Result<RelPath> path = RelPath::parse(std::string(row.bytes(0)));
    const Result<BaselineEntry> entry = decode<BaselineEntry>(row.bytes(1));
    if (!path || path->is_root() || !entry)
      return Error{kDamaged, "an entry of the baseline is damaged"};
    visit(*path, *entry);
    return {};
  });
}

}  // namespace

Result<Baseline> Baseline::open(const std::string& path, SyncState& sync_state) {
  TRY(Database::check(path));
  // A command's turn must not wait for the disk. A power cut may lose the latest transactions.
  Baseline baseline(TRY(Database::open(
      path,
      {"CREATE TABLE header (id INTEGER PRIMARY KEY, record BLOB NOT NULL);"
       "CREATE TABLE agreements (path BLOB PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID",
       "CREATE TABLE journal (id INTEGER PRIMARY KEY, path BLOB NOT NULL, record BLOB);"
       "CREATE TABLE intents (id INTEGER PRIMARY KEY, record BLOB NOT NULL)"},
      "PRAGMA synchronous = NORMAL")));
  TRY(baseline.load(sync_state));
  return baseline;
}

Status Baseline::load(SyncState& sync_state) {
  TRY(database_.query("SELECT record FROM header", {}, [&](const Database::Row& row) -> Status {
    const Result<Header> header = decode<Header>(row.bytes(0));
    if (!header) return Error{kDamaged, "the header of the baseline is damaged"};
    header_ = *header;
    return {};
  }));
  TRY(read_journal([](const RelPath&, const BaselineEntry&) {}));
  TRY(read_intents([this](const Change&) { has_intents_ = true; }));
  TRY(database_.query("SELECT max(id) FROM journal", {}, [&](const Database::Row& row) {
    journal_end_ = row.number(0);
    return Status();
  }));
  return read_entries(
      database_, "SELECT path, record FROM agreements",
      [&](const RelPath& path, const BaselineEntry& entry) { sync_state.restore(path, entry); });
}

Status Baseline::save(const Header& header, SyncState& sync_state, bool settled) {
  const bool drops_intents = has_intents_ && (settled || header.identity != header_.identity);
  if (header == header_ && sync_state.unsaved().empty() && !drops_intents) return {};
  // A crash can be recognised only by boot ids that reached the disk before it.
  const bool flushes = header.boots != header_.boots;
  if (flushes) TRY(database_.run("PRAGMA synchronous = FULL"));
  TRY(database_.transact([&]() -> Status {
    if (header.identity != header_.identity) {
      TRY(database_.run("DELETE FROM agreements"));
      TRY(database_.run("DELETE FROM journal"));
    }
    if (drops_intents) TRY(database_.run("DELETE FROM intents"));
    if (header != header_)
      TRY(database_.run("REPLACE INTO header VALUES (1, ?)", {encode(header)}));
    for (const RelPath& path : sync_state.unsaved()) {
      TRY(database_.run(
          "INSERT INTO journal VALUES (?1, ?2, (SELECT record FROM agreements WHERE path = ?2))",
          {++journal_end_, path.str()}));
      const BaselineEntry& entry = sync_state.at(path).base;
      if (entry == BaselineEntry())
        TRY(database_.run("DELETE FROM agreements WHERE path = ?", {path.str()}));
      else
        TRY(database_.run("REPLACE INTO agreements VALUES (?, ?)", {path.str(), encode(entry)}));
    }
    return {};
  }));
  header_ = header;
  has_intents_ &= !drops_intents;
  sync_state.unsaved() = std::vector<RelPath>();
  return flushes ? database_.run("PRAGMA synchronous = NORMAL") : Status();
}

Status Baseline::add_intents(std::span<const Change> changes) {
  while (!changes.empty()) {
    const auto part = changes.first(std::min(changes.size(), kIntentsPerRecord));
    changes = changes.subspan(part.size());
    TRY(database_.run("INSERT INTO intents (record) VALUES (?)",
                      {encode(IntentRecord{{part.begin(), part.end()}})}));
    has_intents_ = true;
  }
  return {};
}

Status Baseline::read_intents(const std::function<void(const Change&)>& visit) {
  return database_.query("SELECT record FROM intents ORDER BY id", {},
                         [&](const Database::Row& row) -> Status {
                           const Result<IntentRecord> record = decode<IntentRecord>(row.bytes(0));
                           if (!record || !std::ranges::all_of(record->changes, is_well_formed))
                             return Error{kDamaged, "an intent of the baseline is damaged"};
                           std::ranges::for_each(record->changes, std::cref(visit));
                           return {};
                         });
}

Result<std::vector<RelPath>> Baseline::journaled_paths(size_t most) {
  std::vector<RelPath> paths;
  TRY(database_.query("SELECT DISTINCT path FROM journal LIMIT ?", {static_cast<int64_t>(most + 1)},
                      [&](const Database::Row& row) -> Status {
                        paths.push_back(TRY(RelPath::parse(std::string(row.bytes(0)))));
                        return {};
                      }));
  return paths;
}

Status Baseline::read_journal(
    const std::function<void(const RelPath&, const BaselineEntry&)>& visit) {
  return read_entries(database_, "SELECT path, record FROM journal", visit);
}

Status Baseline::confirm(int64_t end) {
  TRY(end == journal_end_ ? database_.run("DELETE FROM journal")
                          : database_.run("DELETE FROM journal WHERE id <= ?", {end}));
  confirmed_ = end;
  return {};
}

}  // namespace hermitfs::sync
