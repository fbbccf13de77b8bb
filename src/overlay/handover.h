#pragma once

#include <condition_variable>
#include <functional>

#include "overlay/copies.h"
#include "overlay/kept_entries.h"

namespace hermitfs::overlay {

// A .gitignore or a dependency marker that is written through the mount may hand paths over from
// the host to the sandbox. The mount must go on showing them as they are, and their open files and
// folders must follow. Thread-safe.
class Handover {
 public:
  Handover(Sides& sides, KeptEntries& kept) : sides_(sides), kept_(kept) {}

  // Every other change by name holds this, from before it picks a side.
  Result<Permit> admit();
  // Whether `path` is a .gitignore of the host's, be it there or not.
  bool is_rules(const RelPath& path);
  // Whether it also has a `!` line, so that more may be ignored without it.
  bool has_exceptions(const RelPath& path);
  // Runs `change` while no other is admitted. It renames `from` to `to`, or changes them if they
  // are the same.
  Status change_rules(const RelPath& from, const RelPath& to,
                      const std::function<Status()>& change);

 private:
  Result<Permit> admit_alone();
  bool may_hide_changes(const RelPath& folder);
  Status push_if_reachable(const std::function<void()>& work = [] {});
  void hand_over_those_that_left(std::vector<Departure> files);
  Status pass_ids_on(const RelPath& top);

  Sides& sides_;
  KeptEntries& kept_;
  Mutex mutex_;
  std::condition_variable left_;
  size_t admitted_ GUARDED_BY(mutex_) = 0;
  bool closed_ GUARDED_BY(mutex_) = false;
};

}  // namespace hermitfs::overlay
