#pragma once

#include <optional>
#include <vector>

#include "base/worker.h"
#include "remotefs/remote_state.h"

namespace hermitfs {

// Fetches small files ahead of a reader, in the order of a depth-first walk from the last file that
// the reader had to wait for. Its lead grows only as the reader uses what was fetched.
class Prefetcher {
 public:
  explicit Prefetcher(RemoteState& state) : state_(state) {}

  // These two are called with the state's mutex held.
  void missed(const RelPath& path);
  void used(size_t bytes);

 private:
  struct Wanted {
    RelPath path;
    Attr attr;
  };

  void start();
  void run();
  std::vector<Wanted> gather(Lock& lock) REQUIRES(state_.mutex);
  // Moves the cursor on, and returns what it then points at. Nothing if it only changed folders.
  std::optional<Wanted> step(Lock& lock) REQUIRES(state_.mutex);
  bool is_needed(const Attr& attr) const;
  void fetch(Lock& lock, std::vector<Wanted> batch) REQUIRES(state_.mutex);

  RemoteState& state_;  // its mutex guards the rest

  RelPath origin_;
  // The walk goes on in `folder_`, after the name `after_`.
  RelPath folder_;
  std::string after_;
  bool wrapped_ = false;  // it reached the end of the tree, and went on from the start
  bool finished_ = true;
  size_t lead_ = 0;
  size_t ahead_ = 0;  // fetched and not used
  bool running_ = false;
  Worker worker_;
};

}  // namespace hermitfs
