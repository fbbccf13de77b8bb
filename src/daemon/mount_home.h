#pragma once

#include <string>

#include "base/result.h"
#include "base/unique_fd.h"
#include "daemon/progress_sink.h"

namespace hermitfs {

// A mountpoint's folder below the state folder, with its key and its log. It outlasts the daemon.
class MountHome {
 public:
  // Waits until no other `hermitfs mount` is at work on this mountpoint, and keeps others waiting
  // until mounted().
  static Result<MountHome> enter(const std::string& mountpoint, ProgressSink& progress_sink);
  void mounted() { turn_ = {}; }

  // For LinkOptions::mount_key. It is the last daemon's if that one is gone, so that what it left
  // in the sandbox is fenced. If that one still lives, to finish its last sync or to serve a mount
  // that was detached lazily, the key is a new one.
  Result<std::string> claim_key();

  std::string log_path() const { return folder_ + "/mount.log"; }

 private:
  MountHome(std::string folder, UniqueFd turn)
      : folder_(std::move(folder)), turn_(std::move(turn)) {}

  std::string folder_;
  UniqueFd turn_;  // the folder, locked
  UniqueFd key_;   // the key's file, locked for as long as the daemon lives
};

}  // namespace hermitfs
