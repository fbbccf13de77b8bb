#pragma once

// Write-behind as the user meets it: its start, its barriers, and what they say.

#include <nlohmann/json_fwd.hpp>

#include "base/progress_sink.h"
#include "remotefs/remote_tree.h"
#include "sandbox/sandbox.h"
#include "wire/control_messages.h"

namespace hermitfs {

class WriteBehindMode {
 public:
  // Also without the flag, this first delivers what an earlier mount has left in the journal.
  Status start(RemoteTree& tree, const Sandbox& sandbox, const FileId& root, ProgressSink& user);

  // Fails for a refusal that the user has not heard of, since the command may rely on that change.
  Status before_command(ProgressSink& caller);
  Status before_sync(const ctl::Sync& request, ProgressSink& caller);
  // Names the refused changes, once all so far are answered. True if the sandbox lacks any.
  bool report(ProgressSink& user);
  // Likewise, at the end of the mount.
  bool finish(ProgressSink& user);
  void add_status(nlohmann::json& report) const;

 private:
  RemoteTree* tree_ = nullptr;
  WriteBehind* behind_ = nullptr;  // null if this mount has no journal
  bool is_on_ = false;
  std::string problem_;
};

}  // namespace hermitfs
