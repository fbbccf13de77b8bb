#pragma once

#include <string>

#include "base/progress_sink.h"
#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// The state folder of one mountpoint, with its key and its log. It outlasts the daemon.
class MountStateFolder {
 public:
  // Waits until no other `hermitfs mount` is at work on this mountpoint, and keeps others waiting
  // until unlock().
  static Result<MountStateFolder> lock(const std::string& mountpoint, ProgressSink& user);
  void unlock() { folder_lock_ = {}; }

  // For LinkOptions::mount_key. If the previous daemon is gone, its key is reused, which fences any
  // agent that it left behind. If it still runs, for its last sync or for a mount that was detached
  // lazily, a new key is made.
  Result<std::string> claim_key();

  std::string log_path() const { return folder_ + "/mount.log"; }

 private:
  MountStateFolder(std::string folder, UniqueFd folder_lock)
      : folder_(std::move(folder)), folder_lock_(std::move(folder_lock)) {}

  std::string folder_;
  UniqueFd folder_lock_;
  UniqueFd key_;  // the key's file, flocked for as long as the daemon lives
};

}  // namespace hermitfs
