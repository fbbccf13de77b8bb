#pragma once

#include <string>

#include "base/database.h"
#include "sync/ledger.h"

namespace hermitfs::sync {

// A Ledger's agreements on the disk. They are stored after the changes that they record, each time
// in one transaction. So after a crash they are behind at worst, and what both sides have alike is
// simply agreed on again.
class Baseline {
 public:
  struct Header {
    std::string identity;  // of the pair of trees; empty before the first sync
    bool holding_deletions = false;
    HERMITFS_FIELDS(identity, holding_deletions)
    bool operator==(const Header&) const = default;
  };

  // Fills `ledger`, which is empty.
  static Result<Baseline> open(const std::string& path, Ledger& ledger);

  const Header& header() const { return header_; }
  // Under a new identity, the ledger's unsaved agreements replace all the others.
  Status save(const Header& header, Ledger& ledger);

 private:
  explicit Baseline(Database database) : database_(std::move(database)) {}

  Database database_;
  Header header_;
};

}  // namespace hermitfs::sync
