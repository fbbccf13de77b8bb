#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/rel_path.h"
#include "policy/verdict.h"
#include "sync/node.h"

namespace hermitfs::sync {

// Why one path is not simply the same on both sides.
struct Problem {
  enum class Topic : uint8_t {
    kConflict,
    kHeld,
    kLeftOut,
    kFailed,  // it could not be read, or written
    kLeftAlone,
    kOnItsWay,  // a large file that the background brings
  };

  Topic topic = Topic::kLeftOut;
  std::string reason;       // printable
  bool fails_sync = false;  // while it lasts, a sync does not count as a success
  bool quiet = false;       // for `status` alone
  // If the path rules are the cause: the path that matched one. Such problems share a notice.
  std::optional<LeftOut> rule;
  bool operator==(const Problem&) const = default;
};

// What there is to tell the user. Thread-safe, and no call waits for a sync.
class Problems {
 public:
  struct Notices {
    bool in_sync = true;
    std::vector<std::string> lines;  // printable
  };

  // A problem lasts until it is cleared. It gives one notice, or with `fails_sync` one every time.
  void set(const RelPath& path, Problem problem);
  void clear(const RelPath& path);
  // One line that stands for many quiet problems, and fails every sync; empty for none.
  void set_summary(std::string line);
  // A notice of a single event. With `fails_sync`, only the next Notices is not in sync.
  void announce(std::string line, bool fails_sync = false);

  // The command that accepts a held path when it is followed by ` -- PATH`.
  void set_pull_command(std::string command);

  // Of many notices of one kind, it gives the first few and a count.
  Notices take_notices();
  // Paths and reasons: the first `most`.
  std::vector<std::pair<RelPath, std::string>> list(Problem::Topic topic, size_t most) const;

 private:
  mutable Mutex mutex_;
  std::map<RelPath, Problem> standing_ GUARDED_BY(mutex_);
  std::set<RelPath> unshown_ GUARDED_BY(mutex_);
  std::set<RelPath> repeated_ GUARDED_BY(mutex_);  // those that fail a sync, and are not quiet
  std::string summary_ GUARDED_BY(mutex_);
  std::string pull_command_ GUARDED_BY(mutex_) = "hermitfs pull";
  Notices announced_ GUARDED_BY(mutex_);
  size_t more_announced_ GUARDED_BY(mutex_) = 0;
};

// "on the host" or "in the sandbox".
std::string place_of(Role role);
// What to say of a path that the rules keep from crossing.
Problem problem_of_verdict(const RelPath& path, const Verdict& verdict);
// What to say of a failed change to side `to`.
Problem problem_of_failure(Role to, const Error& error);

}  // namespace hermitfs::sync
