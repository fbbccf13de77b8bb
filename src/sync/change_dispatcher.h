#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "sync/clock_skew.h"
#include "sync/problems.h"
#include "sync/reconcile.h"
#include "sync/recorder.h"
#include "sync/sync_state.h"
#include "sync/transfer.h"

namespace hermitfs::sync {

// The error code of a pass that paused in the middle of a large file, to let another caller in. The
// next pass resumes the transfer.
inline constexpr int kPaused = EINPROGRESS;

// Sends planned changes to their sides, records the outcomes in the SyncState, and limits retries.
class ChangeDispatcher {
 public:
  // `should_pause` may be null.
  ChangeDispatcher(Both<Side*> sides, SyncState& sync_state, Problems& problems, Recorder& recorder,
                   std::function<bool()> should_pause)
      : sides_(sides),
        sync_state_(sync_state),
        problems_(problems),
        recorder_(recorder),
        should_pause_(std::move(should_pause)) {}

  ClockSkew& clock_skew() { return clock_skew_; }
  // Keeps content that came with an update, so that the next send() need not fetch it.
  void cache_content(std::string content);

  // Whether `change` sends so much that it goes last, and may pause.
  bool is_bulk(const Change& change) const;
  // Sends `changes`, which are all to one side. Returns whether they are sure to need no further
  // round: none resolves a conflict, or relies on content that the side is thought to have.
  Result<bool> send(Role to, std::vector<Change> changes, const OnProgress& progress);
  // Cancels the paused transfers of files that have changed since, on either side.
  Status cancel_stale();
  // For when a side has discarded its unfinished files.
  void forget_paused() { paused_.clear(); }
  // `outcome` belongs to the oldest change to that side that has had none.
  Status record_outcome(Role to, const Outcome& outcome);
  // Makes a change that has left `result` on its side a part of the baseline.
  void record_success(const Change& change, const Node& result);
  // After outcomes were lost and that side was scanned again: infers them from what it now has.
  void infer_outcomes(Role to);
  void infer_outcome(const Change& change);
  bool awaits_outcomes() const { return !in_flight_.host.empty() || !in_flight_.sandbox.empty(); }
  // For a new sandbox.
  void forget();
  // Says which hard links were split since the last call.
  void announce_split_links();

  // The paths to rehash on that side, because a change did not find them as expected.
  std::vector<RelPath> take_stale(Role role) { return std::exchange(stale_[role], {}); }
  // The paths of the changes that met a race, until take_stale() is called for the host.
  const std::vector<RelPath>& raced() const { return stale_.host; }
  // Why `change` must not be tried now, if it has used up its attempts.
  std::optional<Problem> veto(const Change& change) const;
  // Whether a change of `path` has failed for another reason than a race.
  bool is_blocked(const RelPath& path) const;
  // Forgets the failures of changes to that side, except those that would only recur. Returns
  // whether there were any.
  bool allow_retries(Role to);
  // Likewise for the change to `path`, if it failed because a program was writing there.
  bool allow_retry_if_in_use(Role to, const RelPath& path);
  void clear_failures() { failures_.clear(); }
  // Forgets the failures of paths that have left the SyncState, which would otherwise pile up.
  void prune_failures();

 private:
  struct FailedChange {
    Change change;
    Error error;
    int attempts = 0;
  };

  struct Paused {
    Change change;
    TransferItem item;
  };
  struct SplitLinks {
    RelPath first;
    size_t count = 0;
  };

  Result<TransferItem> prepare(const Change& change, std::map<Digest, RelPath>& sent_ahead);
  Status cancel(const Change& change, const TransferItem& item);
  TransferItem make_item(const Change& change) const;
  // `sent_ahead` has the large files that are sent ahead of this one, by digest.
  void find_reuse(const Change& change, TransferItem& item,
                  std::map<Digest, RelPath>& sent_ahead) const;
  int attempts_at(const Change& change) const;
  void announce_conflict(const Change& change);

  Both<Side*> sides_;
  SyncState& sync_state_;
  Problems& problems_;
  Recorder& recorder_;
  const std::function<bool()> should_pause_;
  ClockSkew clock_skew_;
  InlineContents inline_contents_;
  size_t inline_bytes_ = 0;
  Both<std::deque<Change>> in_flight_;
  Both<std::vector<RelPath>> stale_;
  std::map<RelPath, FailedChange> failures_;
  std::map<RelPath, Paused> paused_;
  Both<SplitLinks> split_links_;
};

}  // namespace hermitfs::sync
