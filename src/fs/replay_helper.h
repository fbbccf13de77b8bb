#pragma once

// The process that makes a Replayer's calls on the mount. It is not a thread of the daemon: one
// that waits for its own process's answer can never end once that process is killed or crashes.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/fields.h"

namespace hermitfs {

inline constexpr std::string_view kReplayHelperFlag = "--replay-helper";

struct ReplayOrder {
  enum class Call {
    kMake,
    kRemove,
    kRename,  // of `from`
    kWrite,   // sets the modification time alone, which inotify reports as a write
    kTouch,
    kClose,  // opens for writing, and closes
    kLookUp,
  };

  // One name of a path.
  struct Hop {
    std::string name;
    bool forced = false;  // the kernel must ask the daemon, whatever it has cached
    HERMITFS_FIELDS(name, forced)
  };

  std::string mountpoint;
  // A secret that the daemon's statfs gives to this process alone. No call is made on a descriptor
  // that does not give it, since the path may lead to the bare folder or another mount by now.
  uint64_t token = 0;
  Call call = Call::kLookUp;
  bool is_folder = false;
  std::vector<Hop> path;
  std::vector<Hop> from;
  HERMITFS_FIELDS(mountpoint, token, call, is_folder, path, from)
};

// Reads orders from standard input, a packet socket, and answers each with an errno, until its end.
int run_replay_helper();

}  // namespace hermitfs
