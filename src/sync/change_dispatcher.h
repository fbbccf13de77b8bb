#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "sync/clock_gap.h"
#include "sync/problems.h"
#include "sync/reconcile.h"
#include "sync/sync_state.h"
#include "sync/transfer.h"

namespace hermitfs::sync {

// The code of a pass that stopped in the middle of a large file, to let a caller in. The next pass
// goes on from there.
inline constexpr int kPaused = EINPROGRESS;

// Sends planned changes on their way, and books what came of them in the SyncState.
class ChangeDispatcher {
 public:
  // `should_pause` may be null.
  ChangeDispatcher(Both<Side*> sides, SyncState& sync_state, Problems& problems,
                   std::function<bool()> should_pause)
      : sides_(sides),
        sync_state_(sync_state),
        problems_(problems),
        should_pause_(std::move(should_pause)) {}

  ClockGap& clock_gap() { return clock_gap_; }
  // Content that came with a finding.
  void stock(std::string content);

  // Whether `change` sends so much that it goes last, and may pause.
  bool is_bulk(const Change& change) const;
  // All of `changes` go to one side. Returns whether they are plain: none has a conflict, or counts
  // on content that the side is thought to have.
  Result<bool> send(Role to, std::vector<Change> changes, const Meter& meter);
  // Cancels the paused transfers of files that have changed since, on either side.
  Status cancel_stale();
  // For when a side has dropped its unfinished files.
  void forget_paused() { paused_.clear(); }
  // For the oldest change that has had no outcome.
  Status book(Role to, const Outcome& outcome);
  // Once outcomes were lost and the SyncState is current again: what took effect is found by
  // looking.
  void settle_by_looking(Role to);
  // For a new sandbox.
  void forget();
  // Says which hard links were split since the last call.
  void announce_split_links();

  // What has to be read again, on that side, because a change did not find it as expected.
  std::vector<RelPath> take_doubts(Role role) { return std::exchange(doubts_[role], {}); }
  // The paths of the changes that were raced, until the host's doubts are taken.
  const std::vector<RelPath>& raced() const { return doubts_.host; }
  // Why `change` is not to be tried now, if it has failed before.
  std::optional<Problem> objection(const Change& change) const;
  // Whether a change of `path` has failed for another reason than a race.
  bool is_blocked(const RelPath& path) const;
  // Lets changes to that side be tried again, but for those that would only fail the same way.
  // Returns whether there were any.
  bool forgive(Role to);
  // Likewise for a change that waited until nobody writes to `path` on that side.
  bool forgive_in_use(Role to, const RelPath& path);
  void forgive_all() { setbacks_.clear(); }
  // For paths that are gone from the SyncState, whose failures would otherwise pile up.
  void forgive_vanished();

 private:
  struct Setback {
    Change change;
    Error error;
    int attempts = 0;
  };

  struct Paused {
    Change change;
    Shipment shipment;
  };
  struct SplitLinks {
    RelPath first;
    size_t count = 0;
  };

  Result<Shipment> prepare(const Change& change, std::map<Digest, RelPath>& shipped);
  Status cancel(const Change& change, const Shipment& shipment);
  Shipment pack(const Change& change) const;
  // `shipped` has the large files that go ahead of this one.
  void find_reuse(const Change& change, Shipment& shipment,
                  std::map<Digest, RelPath>& shipped) const;
  int attempts_at(const Change& change) const;
  void land(const Change& change, const Node& landed);
  void announce_conflict(const Change& change);

  Both<Side*> sides_;
  SyncState& sync_state_;
  Problems& problems_;
  const std::function<bool()> should_pause_;
  ClockGap clock_gap_;
  InlineContents inline_contents_;
  size_t inline_bytes_ = 0;
  Both<std::deque<Change>> under_way_;
  Both<std::vector<RelPath>> doubts_;
  std::map<RelPath, Setback> setbacks_;
  std::map<RelPath, Paused> paused_;
  Both<SplitLinks> split_links_;
};

}  // namespace hermitfs::sync
