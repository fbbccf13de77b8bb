#include "sync/baseline.h"

#include "base/codec.h"

namespace hermitfs::sync {

Result<Baseline> Baseline::open(const std::string& path, Ledger& ledger) {
  // A command's turn must not wait for the disk. A power cut may lose the latest transactions.
  Baseline baseline(TRY(Database::open(
      path,
      {"CREATE TABLE header (id INTEGER PRIMARY KEY, record BLOB NOT NULL);"
       "CREATE TABLE agreements (path BLOB PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID"},
      "PRAGMA synchronous = NORMAL")));
  Database& database = baseline.database_;
  TRY(database.query("SELECT record FROM header", {}, [&](const Database::Row& row) -> Status {
    baseline.header_ = TRY(decode<Header>(row.bytes(0)));
    return {};
  }));
  const auto restore = [&](const Database::Row& row) -> Status {
    ledger.restore(TRY(RelPath::parse(std::string(row.bytes(0)))),
                   TRY(decode<Agreement>(row.bytes(1))));
    return {};
  };
  TRY(database.query("SELECT path, record FROM agreements", {}, restore));
  return baseline;
}

Status Baseline::save(const Header& header, Ledger& ledger) {
  if (header == header_ && ledger.unsaved().empty()) return {};
  TRY(database_.transact([&]() -> Status {
    if (header.identity != header_.identity) TRY(database_.run("DELETE FROM agreements"));
    if (header != header_)
      TRY(database_.run("REPLACE INTO header VALUES (1, ?)", {encode(header)}));
    for (const RelPath& path : ledger.unsaved()) {
      const Agreement& agreement = ledger.at(path).agreed;
      if (agreement == Agreement())
        TRY(database_.run("DELETE FROM agreements WHERE path = ?", {path.str()}));
      else
        TRY(database_.run("REPLACE INTO agreements VALUES (?, ?)",
                          {path.str(), encode(agreement)}));
    }
    return {};
  }));
  header_ = header;
  ledger.unsaved() = std::vector<RelPath>();
  return {};
}

}  // namespace hermitfs::sync
