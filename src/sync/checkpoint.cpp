#include "sync/checkpoint.h"

#include "sync/flush.h"

namespace hermitfs::sync {
namespace {

// Changes gather for this long, so that a run of commands shares one flush.
constexpr auto kCheckpointDelay = 500ms;
constexpr auto kCheckpointPoll = 100ms;

Status explain_flush_error(Status status, const char* place) {
  if (status || ends_session(status.code())) return status;
  return status.error().within(std::string("synced files cannot be flushed to the disk ") + place);
}

}  // namespace

DueTime Checkpointer::due() const {
  if (running_) return Clock::now() + kCheckpointPoll;
  if (!baseline_.has_journal()) return std::nullopt;
  return start_at_.value_or(Clock::now());
}

Status Checkpointer::advance() {
  if (running_) {
    if (!running_->sides.host.ready() || !running_->sides.sandbox.ready() ||
        !running_->state.ready())
      return {};
    TRY(complete());
  }
  if (!baseline_.has_journal()) return {};
  if (!start_at_) start_at_ = Clock::now() + kCheckpointDelay;
  return Clock::now() < *start_at_ ? Status() : start();
}

Status Checkpointer::finish() {
  if (running_) TRY(complete());
  if (!baseline_.has_journal()) return {};
  TRY(start());
  return complete();
}

// The side that a change came from is flushed too: if that lost the file, the copy would follow.
Status Checkpointer::start() {
  start_at_.reset();
  std::vector<RelPath> paths = TRY(baseline_.journaled_paths(kMaxPathsToFlush));
  if (paths.empty()) return baseline_.confirm(baseline_.journal_end());
  running_ = {baseline_.journal_end(),
              {sides_.host->flush(paths), sides_.sandbox->flush(paths)},
              flush_state()};
  return {};
}

// SQLite holds no lock on its write-ahead log, so opening and closing that here releases none.
Future<Done> Checkpointer::flush_state() {
  const std::vector<RelPath> paths{*RelPath::parse("baseline.db-wal")};
  Future<Done> flushed;
  flusher_.post([flushed, state = state_, paths] { flushed.set(flush_paths(*state, paths)); });
  return flushed;
}

Status Checkpointer::complete() {
  if (!running_) return {};
  const Running running = std::move(*running_);
  running_.reset();
  TRY(explain_flush_error(running.sides.host.take(), "on the host"));
  TRY(explain_flush_error(running.sides.sandbox.take(), "in the sandbox"));
  TRY(explain_flush_error(running.state.take(), "in hermitfs's state folder"));
  return baseline_.confirm(running.journal_end);
}

}  // namespace hermitfs::sync
