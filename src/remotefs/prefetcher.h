#pragma once

#include <array>
#include <list>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "base/worker.h"
#include "remotefs/listing_walk.h"
#include "remotefs/package_plan.h"
#include "remotefs/remote_state.h"

namespace hermitfs {

// Fetches files in bulk before they are asked for, whatever the order and the number of readers.
//
// Each miss starts a range of paths, in depth-first order, that grows at both ends. Ranges that
// meet become one. An end grows only as far as its credit pays for. A miss earns credit for both
// ends, the more the more misses came just before it; reading a fetched file earns some for the end
// that fetched it. So a walk in either direction draws one end along ahead of itself, and scattered
// reads soon cover their part of the tree.
//
// A module loader picks a few of many packages instead, and starts each at the same name. Such
// misses pay for a *shallow* range, which takes only the small files at the top of each package.
// Where the packages name their dependencies, a PackagePlan does better, and goes first.
class Prefetcher {
 public:
  explicit Prefetcher(RemoteState& state) : state_(state) {}

  // These two are called with the state's mutex held, when a file's first block is read and when
  // it then has to be asked for.
  void used(const RelPath& path, const Attr& attr);
  void missed(const RelPath& path, const Attr& attr);

 private:
  using Direction = ListingWalk::Direction;

  struct End {
    RelPath edge;           // the last path that it has dealt with
    int64_t credit = 0;     // in bytes
    int64_t ahead = 0;      // fetched and not read
    bool finished = false;  // at the end of the range's scope
  };

  struct Range {
    RelPath scope;   // the folder that it stays within
    RelPath origin;  // of the miss that started it
    std::array<End, 2> ends;
    bool shallow = false;  // `scope` holds the packages; it merges with no other range

    End& end(Direction direction) { return ends.at(static_cast<size_t>(direction)); }
  };

  struct Wanted {
    RelPath path;
    Attr attr;
    uint64_t index = 0;  // of the block
  };

  struct Batch {
    std::vector<Wanted> blocks;
    std::optional<RelPath> unlisted;  // the folder that the end has come to
  };

  Range* find_range(const RelPath& path);
  Range* find_neighbour(Range& range, Direction direction);
  // False unless the miss is a module loader's, and there are packages left to fetch.
  bool fund_shallow_range(const RelPath& path, int64_t credit);
  void note_activity();
  void start();
  void run();
  Status follow_plan(Lock& lock) REQUIRES(state_.mutex);
  std::pair<Range*, Direction> neediest_end();
  Batch advance(Range& range, Direction direction) REQUIRES(state_.mutex);
  // Adds what is needed of the file to `batch`, and returns the cost.
  int64_t want(const RelPath& path, const Attr& attr, Batch& batch) const;
  void merge(Range& range, Range& neighbour, Direction direction);
  Status list(Lock& lock, const RelPath& folder) REQUIRES(state_.mutex);
  Status fetch(Lock& lock, Direction direction) REQUIRES(state_.mutex);
  Status send(Lock& lock, std::vector<Wanted> blocks, size_t bytes) REQUIRES(state_.mutex);

  RemoteState& state_;  // its mutex guards the rest

  PackagePlan packages_;
  std::list<Range> ranges_;                       // the latest first
  std::unordered_map<FileId, Direction> unread_;  // with the end that fetched each
  std::vector<Wanted> unsent_;                    // within a range, and waiting for the window
  Clock::time_point last_active_;
  // These three count from the readers' last pause.
  int64_t misses_ = 0;
  int64_t unread_bytes_ = 0;
  std::set<RelPath> unlistable_;
  bool running_ = false;
  Worker worker_;
};

}  // namespace hermitfs
