#pragma once

#include <string>

#include "policy/rules.h"
#include "sync/side.h"
#include "sync/summary.h"

namespace hermitfs::sync {

// The side at the far end of a link. A session lasts for one connection at most. When it is lost,
// calls fail with ECONNRESET or ESTALE. What it returns is well formed, but need not be true.
class Peer : public Side {
 public:
  struct Opening {
    Summary actual;
    // Bounds on how far its clock is ahead.
    int64_t least_gap_ns = 0;
    int64_t most_gap_ns = 0;
    std::string boot;  // see boot_of()
  };

  // The two halves of starting a session. meet() returns the sandbox's identity, which is another
  // one once it is replaced. Given what the host takes the tree to be, open() returns what it is.
  // The paths in the buckets that differ then come as findings.
  virtual Result<std::string> meet() = 0;
  virtual Result<Opening> open(const RuleSet& rules, const Summary& believed) = 0;
  // All that the host has is on its way. Commands that met no root wait for this.
  virtual void caught_up() = 0;
  virtual void close() = 0;
  virtual bool is_open() const = 0;

  // Whether next_report() would wait.
  virtual bool is_busy() const = 0;
  // Whether it has said, since the last look, that a look would find something.
  virtual bool is_dirty() const = 0;
};

}  // namespace hermitfs::sync
