#pragma once

#include <string>

#include "policy/rules.h"
#include "sync/bucket_sums.h"
#include "sync/side.h"

namespace hermitfs::sync {

// A report that announces more counts for at least this much, so that an endless listing ends.
inline constexpr uint64_t kMinReportMemory = 1 << 20;

inline Error listing_too_long() {
  return {EFBIG,
          "the sandbox lists more paths than the limit of about two million; delete some there, or "
          "name their folder in .hermitignore"};
}

// The sandbox's side, at the far end of a link. A session lasts for one connection at most. When it
// is lost, calls fail with ECONNRESET or ESTALE. Results are well formed, but need not be true.
class Peer : public Side {
 public:
  struct Root {
    std::string identity;  // changes when the sandbox or its root is replaced
    bool is_home = false;  // see RuleSet::root_is_home
  };
  struct Opening {
    BucketSums actual;
    // Bounds on how far the sandbox's clock is ahead of the host's.
    int64_t min_skew_ns = 0;
    int64_t max_skew_ns = 0;
    std::string boot;  // see boot_of()
  };
  struct Snapshot {
    uint64_t number = 0;
    ScanMode scan_mode = ScanMode::kCommand;
    bool awaited = false;  // by next_report()
    // Commands wait until it is taken, however long that lasts, and it keeps large files too.
    bool exact = false;
  };

  // Ends any session, and makes sure of a connection. If there is one, it costs no round trip.
  virtual Result<Root> connect() = 0;
  // Starts a session, after connect(). `assumed` sums up the sandbox's tree as the host knows it.
  // All paths in the buckets that differ are then reported as updates.
  virtual Result<Opening> open(const RuleSet& rules, const BucketSums& assumed) = 0;
  // For a seed: stores new paths, in RelPath's order and one delta each, where no scan sees them.
  // They are lost with the session. It fails once an earlier call is known to have failed. One
  // other thread may make these calls, while the engine's own at most calls close().
  virtual Status stage(std::vector<Delta> deltas) = 0;
  // Moves them into the tree, and replaces nothing. Unless next_report() then fails, each is as its
  // delta wanted, and counts as reported.
  virtual Status publish_stage() = 0;
  // Says that the host has sent all of its changes. Commands that found no root wait for this.
  virtual void caught_up() = 0;
  virtual void close() = 0;
  virtual bool is_open() const = 0;

  // From any thread: as scan(), but its reports say no more than it found, and the last one has its
  // number. It fails at once if no session is open or on its way.
  virtual Status snapshot(const Snapshot& wanted) = 0;
  // The host needs no more bytes of the snapshots up to this one.
  virtual void release_snapshots(uint64_t number) = 0;

  // Whether next_report() would wait.
  virtual bool is_busy() const = 0;
  // Whether the sandbox has said, since the last scan, that it has changes.
  virtual bool is_dirty() const = 0;
};

}  // namespace hermitfs::sync
