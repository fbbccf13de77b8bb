#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/database.h"
#include "sync/reconcile.h"
#include "sync/sync_state.h"

namespace hermitfs::sync {

// The baseline on the disk: each path's state when the two sides last agreed. Entries are saved in
// one transaction, after the changes that they record. So after a kill they are behind at worst.
// To tell by how much, each change is first saved as an intent.
//
// A power cut can also leave entries ahead of the files. So an entry is provisional until both
// sides have flushed its path, and until then a journal keeps the entry that it replaced.
class Baseline {
 public:
  struct Header {
    std::string identity;  // of the pair of trees; empty before the first sync
    bool holding_deletions = false;
    uint64_t lost_files = 0;  // the wipe guard's count
    // See boot_of(). Both are empty after a clean end, when a reboot can have lost nothing.
    Both<std::string> boots;
    bool has_new_digests = false;  // see renew_digests()
    HERMITFS_FIELDS(identity, holding_deletions, lost_files, boots, has_new_digests)
    bool operator==(const Header&) const = default;
  };

  // Loads the entries into an empty `sync_state`, which after kDamaged may hold some of them.
  static Result<Baseline> open(const std::string& path, SyncState& sync_state);

  const Header& header() const { return header_; }
  // Stores the unsaved entries. If the identity is new, they replace all the others. The intents go
  // if they are `settled`: the outcome of each is in the entries.
  Status save(const Header& header, SyncState& sync_state, bool settled);

  // Call it before the changes are sent.
  Status add_intents(std::span<const Change> changes);
  bool has_intents() const { return has_intents_; }
  // The oldest first.
  Status read_intents(const std::function<void(const Change&)>& visit);

  bool has_journal() const { return confirmed_ < journal_end_; }
  // Grows with each entry.
  int64_t journal_end() const { return journal_end_; }
  // Some paths of the journal: all of them, unless there are more than `most`.
  Result<std::vector<RelPath>> journaled_paths(size_t most);
  // Visits each journaled path with a baseline entry that it had earlier.
  Status read_journal(const std::function<void(const RelPath&, const BaselineEntry&)>& visit);
  // Drops the entries up to an earlier journal_end(), whose paths both sides have since flushed.
  Status confirm(int64_t end);

 private:
  explicit Baseline(Database database) : database_(std::move(database)) {}
  Status load(SyncState& sync_state);

  Database database_;
  Header header_;
  bool has_intents_ = false;
  int64_t confirmed_ = 0;
  int64_t journal_end_ = 0;
};

}  // namespace hermitfs::sync
