#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "sync/clock_gap.h"
#include "sync/ledger.h"
#include "sync/reconcile.h"
#include "sync/remarks.h"
#include "sync/transfer.h"

namespace hermitfs::sync {

// Sends planned changes on their way, and books what came of them in the Ledger.
class Courier {
 public:
  Courier(Both<Side*> sides, Ledger& ledger, Remarks& remarks)
      : sides_(sides), ledger_(ledger), remarks_(remarks) {}

  ClockGap& clock_gap() { return clock_gap_; }
  // Content that came with a finding.
  void stock(std::string content);

  // All of `changes` go to one side. Returns whether they are plain: none has a conflict, or counts
  // on content that the side is thought to have.
  Result<bool> send(Role to, std::vector<Change> changes, const Meter& meter);
  // For the oldest change that has had no outcome.
  Status book(Role to, const Outcome& outcome);
  // Once outcomes were lost and the Ledger is current again: what took effect is found by looking.
  void settle_by_looking(Role to);
  // For a new sandbox.
  void forget();

  // What has to be read again, on that side, because a change did not find it as expected.
  std::vector<RelPath> take_doubts(Role role) { return std::exchange(doubts_[role], {}); }
  // The paths of the changes that were raced, until the host's doubts are taken.
  const std::vector<RelPath>& raced() const { return doubts_.host; }
  // Why `change` is not to be tried now, if it has failed before.
  std::optional<Remark> objection(const Change& change) const;
  // Lets changes to that side be tried again, but for those that the rules refused. Returns whether
  // there were any.
  bool forgive(Role to);
  void forgive_all() { setbacks_.clear(); }
  // For paths that are gone from the Ledger, whose failures would otherwise pile up.
  void forgive_vanished();

 private:
  struct Setback {
    Change change;
    Error error;
    int attempts = 0;
  };

  Shipment pack(const Change& change) const;
  // `shipped` has the large files that go ahead of this one.
  void find_reuse(const Change& change, Shipment& shipment,
                  std::map<Digest, RelPath>& shipped) const;
  int attempts_at(const Change& change) const;
  void land(const Change& change, const Node& landed);
  void announce_conflict(const Change& change);

  Both<Side*> sides_;
  Ledger& ledger_;
  Remarks& remarks_;
  ClockGap clock_gap_;
  Parcels parcels_;
  size_t parcel_bytes_ = 0;
  Both<std::deque<Change>> under_way_;
  Both<std::vector<RelPath>> doubts_;
  std::map<RelPath, Setback> setbacks_;
};

}  // namespace hermitfs::sync
