#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/process.h"
#include "fs/filesystem.h"
#include "fs/replay_helper.h"

namespace hermitfs {

// Makes the kernel raise an inotify event, which it does only for a call on the mount. A helper
// process makes that call, and the Replayer answers it from a script, with no effect on the Tree.
//
// To remove a name the kernel must first find it, and to make one it must not. So the helper's
// lookups are answered as the call needs, mostly with a *phantom*: a node that stands for nothing.
// The kernel may keep no such answer, so every other program asks again and gets the truth.
class Replayer {
 public:
  using Name = NodeTable::Name;
  using NodeInfo = Filesystem::NodeInfo;
  using Call = ReplayOrder::Call;

  struct Place {
    // If absent, it is in a phantom folder, where only the watchers of `node` itself hear of it.
    std::optional<Name> name;
    // What the call is to find there; 0 for a phantom, or for nothing where a name is made.
    NodeId node = 0;
  };

  struct Step {
    Call call = Call::kLookUp;
    bool is_folder = false;
    Place place;
    Place from;  // of a rename
    // Asked under the kernel's lock on the folder. If false, the step fails with ECANCELED.
    std::function<bool()> is_current;
  };

  Replayer(Filesystem& filesystem, std::string mountpoint);

  // Returns once the kernel has raised the event. One thread makes these calls.
  Status run(const Step& step);
  // IN_ATTRIB, and for a file IN_MODIFY too, under whatever name the node has or had.
  Status touch(NodeId node);

  // Whether a request is the helper's. None of those may reach the Filesystem's own changes.
  bool is_helper(pid_t caller) const { return caller != 0 && caller == helper_pid_; }
  // The answers to its requests, from any thread. Each NodeInfo for a name counts a lookup.
  Result<NodeInfo> look_up(const Name& name);
  Result<NodeInfo> stat(NodeId node, bool sets_times);
  Result<NodeInfo> make(const Name& name, uint32_t mode);
  Status remove(const Name& name);
  Status rename(const Name& from, const Name& to);
  // For statfs, which the helper also calls last before it changes a name.
  uint64_t token();

 private:
  // What a lookup of one name gives.
  struct Answer {
    NodeId node = 0;              // as long as the kernel has it
    NodeId phantom = 0;           // otherwise
    bool truthful = false;        // unless the kernel cannot have the name, and then `phantom`
    std::optional<NodeId> given;  // since the last token(); 0 for ENOENT
  };

  struct Script {
    Call call = Call::kLookUp;
    Name name;
    Name from;
    std::function<bool()> is_current;
    std::map<Name, Answer> answers;
  };

  NodeId new_phantom(bool is_folder);
  // These two add the answers along the way to `script`.
  Result<std::vector<ReplayOrder::Hop>> route_to_folder(NodeId folder, Script& script) const;
  Result<std::vector<ReplayOrder::Hop>> route(const Name& name, const Answer& answer,
                                              Script& script) const;
  Status run_on_folder(Call call, NodeId folder);
  Status perform(ReplayOrder order, Script script);
  Status start_helper();
  Status send_order(const ReplayOrder& order);
  Result<NodeInfo> recall(NodeId node, const Name& name);
  // The nodes that the kernel has just found at the names of a call, if that is the script's.
  Result<std::pair<NodeId, NodeId>> accept(Call call, const Name& name, const Name& from = {});

  Filesystem& filesystem_;
  NodeTable& nodes_;
  const std::string mountpoint_;
  const uint64_t token_;
  const Name phantom_folder_;  // in the root, under a name that nobody can guess

  // Used by run()'s thread only.
  NodeId last_phantom_;
  std::optional<Process> helper_;
  UniqueFd socket_;

  // It stays until the helper is gone for good, so that no late request passes for another's.
  std::atomic<pid_t> helper_pid_ = 0;
  Mutex mutex_;
  Script script_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
