#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/rel_path.h"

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
  bool unsettling = false;  // while it stands, a sync has not succeeded
  bool quiet = false;       // for `status` alone
  bool operator==(const Problem&) const = default;
};

// What there is to tell the user. Any thread may call it, and none is kept waiting.
class Problems {
 public:
  struct News {
    bool settled = true;
    std::vector<std::string> notices;  // printable lines
  };

  // A remark stands until it is cleared. It is a notice once, or if it is unsettling, every time.
  void set(const RelPath& path, Problem problem);
  void clear(const RelPath& path);
  // An unsettling line that stands for many quiet remarks; empty for none.
  void set_summary(std::string line);
  // Something that happened. If `unsettling`, it spoils the next News alone.
  void announce(std::string line, bool unsettling = false);

  // Of many notices of one kind, it gives the first few and a count.
  News take_news();
  // Paths and reasons: the first `most`.
  std::vector<std::pair<RelPath, std::string>> list(Problem::Topic topic, size_t most) const;

 private:
  mutable std::mutex mutex_;  // guards the rest
  std::map<RelPath, Problem> standing_;
  std::set<RelPath> unshown_;
  std::set<RelPath> repeated_;  // unsettling, and not quiet
  std::string summary_;
  News announced_;
  size_t more_announced_ = 0;
};

}  // namespace hermitfs::sync
