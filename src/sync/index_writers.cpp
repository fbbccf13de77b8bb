// The part of the Index that deals with files that a program is still writing.

#include "sync/index.h"
#include "sync/writers.h"

namespace hermitfs::sync {
namespace {

// A large file that keeps being rewritten is copied anew each time, so at most at this rate.
constexpr uint64_t kBusyBytesPerSecond = 10 << 20;
// Rehashing a large file that keeps growing takes at most one part in this many of a core.
constexpr int kGrowthShare = 8;
// A command waits for an open file to be hashed only up to this size.
constexpr uint64_t kMaxOpenBytesForCommand = 256 << 20;
// A file this young, met in a folder that had no watch, may still be open.
constexpr std::chrono::nanoseconds kYoungFile = 200ms;

}  // namespace

void Index::note_writer(const RelPath& path) {
  const auto found = records_.find(path);
  if (found == records_.end()) return;
  found->second.open_for_writing = true;
  recheck_.insert(path);
}

void Index::recheck_writer(const RelPath& path, Record& record) {
  if (record.had_writer) recheck_.insert(path);
  if (!record.open_for_writing) return;
  record.open_for_writing = has_writer(*tree_, path);
  (record.open_for_writing ? recheck_ : changed_).insert(path);
}

bool Index::postpone_for_writer(const RelPath& path, const Attr& attr, ScanMode scan_mode) {
  if (scan_mode == ScanMode::kCommand) {
    const bool is_slow =
        queue_.is_being_rewritten(path) || stored_size(attr) > kMaxOpenBytesForCommand;
    if (!is_slow || !has_writer(*tree_, path)) return false;
    queue_.add(path, {}, Clock::now());
    postponed_.insert(path);
    return true;
  }
  if (scan_mode != ScanMode::kBackground) return false;
  if (queue_.contains(path)) return true;
  const int64_t now_ns = wall_clock_ns();
  if (attr.ctime_ns > now_ns || attr.ctime_ns < now_ns - kYoungFile.count()) return false;
  queue_.add_at(path, Clock::now() + kYoungFile);
  return true;
}

void Index::throttle_if_busy(const RelPath& path, const Attr& attr, const HashResult& hashed,
                             Clock::time_point hashed_from) {
  if (!hashed.is_database && !has_writer(*tree_, path)) return;
  const auto seconds = static_cast<int64_t>(stored_size(attr) / kBusyBytesPerSecond);
  const Clock::duration rest =
      hashed.extends ? kGrowthShare * (Clock::now() - hashed_from) : 1s * seconds;
  queue_.throttle(path, hashed_from + rest, !hashed.extends);
}

}  // namespace hermitfs::sync
