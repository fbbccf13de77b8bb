#pragma once

#include <memory>
#include <optional>

#include "base/clock.h"
#include "base/worker.h"
#include "sync/baseline.h"
#include "sync/side.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// Makes the baseline durable, in batches. A checkpoint has both sides flush the paths in the
// Baseline's journal, and then drops those entries. Only finish() waits for a disk.
class Checkpointer {
 public:
  // `state` is the baseline's folder.
  Checkpointer(Both<Side*> sides, Baseline& baseline, std::shared_ptr<PinnedTree> state)
      : sides_(sides), baseline_(baseline), state_(std::move(state)) {}

  // When advance() is to be called next, if at all.
  DueTime due() const;
  // Starts a checkpoint, or completes one, as far as that is due. It needs an open session.
  Status advance();
  // Returns once all that is in the journal is on both disks.
  Status finish();
  // For a session that has ended. Its journal entries stay for the next checkpoint.
  void abandon() { running_.reset(); }

 private:
  struct Running {
    int64_t journal_end = 0;
    Both<Future<Done>> sides;
    Future<Done> state;
  };

  Status start();
  Future<Done> flush_state();
  Status complete();

  const Both<Side*> sides_;
  Baseline& baseline_;
  const std::shared_ptr<PinnedTree> state_;
  DueTime start_at_;
  std::optional<Running> running_;
  Worker flusher_;
};

}  // namespace hermitfs::sync
