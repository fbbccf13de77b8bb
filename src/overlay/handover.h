#pragma once

#include <condition_variable>
#include <functional>

#include "overlay/sides.h"

namespace hermitfs::overlay {

// A .gitignore that is written through the mount may hand paths over from the host to the sandbox.
// The mount must go on showing them as they are, and their open files must follow. Thread-safe.
class Handover {
 public:
  explicit Handover(Sides& sides) : sides_(sides) {}

  // Every other change by name holds this, from before it picks a side.
  Result<Permit> admit();
  // Runs `change`, which gives the .gitignore at `path` new content, while no other is admitted.
  Status change_rules(const RelPath& path, const std::function<Status()>& change);

 private:
  Result<Permit> admit_alone();
  bool may_hide_changes(const RelPath& folder);
  Status push_if_reachable();
  void copy_those_that_left(std::vector<RelPath> files);

  Sides& sides_;
  Mutex mutex_;
  std::condition_variable left_;
  size_t admitted_ GUARDED_BY(mutex_) = 0;
  bool closed_ GUARDED_BY(mutex_) = false;
};

}  // namespace hermitfs::overlay
