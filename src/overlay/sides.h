#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "overlay/overlay_file.h"
#include "overlay/recent_removals.h"
#include "overlay/router.h"
#include "overlay/sandbox_entries.h"
#include "overlay/staging.h"
#include "policy/workspace_rules.h"

namespace hermitfs::sync {
class Engine;
}

namespace hermitfs::overlay {

// What the mount needs of sync.
struct SyncControl {
  // Sends the host's changes to the sandbox, waits for them, and runs `work` while sync waits.
  std::function<Status(const std::function<Status()>& work)> after_push;
  // Only within such work: returns once both sides agree.
  std::function<Status()> barrier;
  // Likewise, for what sync knows.
  const sync::Engine& engine;
};

// The places where a mirror mount's entries are stored, and which entry is where. Thread-safe.
class Sides {
 public:
  struct Found {
    Side side = Side::kHost;
    Attr attr;  // as stored
  };

  Sides(std::shared_ptr<PinnedTree> workspace, Link& link, RemoteTree& remote,
        std::unique_ptr<Staging> staging, SyncControl sync);

  // By the rules as they are now. Without them the mount shows nothing, rather than what they might
  // have hidden.
  Result<Router> router(Router::Purpose purpose);
  // By the rules as the latest call found them, which costs no look at the disk.
  Router latest_router();
  uint64_t outer_rules_revision() { return rules_.outer_revision(); }
  Result<Found> find(const Router& router, const RelPath& path);
  // With the attributes that the mount shows. Attr::watched and `*steady` are as for
  // Router::list(), and never set for what another side has a share in.
  Result<std::vector<Entry>> list(const Router& router, const RelPath& folder,
                                  bool* steady = nullptr);
  Attr as_shown(const RelPath& path, Found found);

  // Where a new entry is put. `target` is a symlink's, and `exclusive` is O_EXCL.
  Side side_for(const Router& router, const RelPath& path, uint32_t mode,
                const std::string& target = {}, bool exclusive = false);
  // Runs `change`, which changes, makes or removes the entry at `path` on that side.
  Status edit(const Router& router, Side side, const RelPath& path,
              const std::function<Status()>& change);
  // Runs `make`, which puts an entry of this mode at `path` on that side, with what must come
  // before and after.
  Status put(const Router& router, Side side, const RelPath& path, uint32_t mode,
             const std::function<Status()>& make);
  // After an entry has left that side. It may wait for sync.
  void note_gone(Side side, const RelPath& path);
  // Gives the sandbox a folder that the mount shows. Only for work that has just pushed.
  Status make_in_sandbox(const RelPath& folder);
  // Has sync give it to the sandbox, if it is not there yet.
  Status ensure_in_sandbox(const RelPath& folder);
  // Sync leaves the sandbox's folder in place, when the host's goes, unless it has heard that the
  // sandbox's own entries in it are gone. This lets it hear.
  void prepare_to_remove(const RelPath& folder);
  // Lets sync hear of a change to this name in the sandbox. Until it has, it may give SandboxNames
  // the name's earlier state once more.
  void tell_sync_of(const RelPath& path);
  // See SyncControl. Calls of after_push() may be nested.
  Status after_push(const std::function<Status()>& work);
  Status barrier() const { return sync_.barrier(); }
  const sync::Engine& engine() const { return sync_.engine; }
  // Returns once remote() knows what sync has changed in the sandbox.
  Status hear_of_sync();
  // False while the link is known to fail.
  bool is_reachable();
  bool has_recent_removals(const RelPath& folder) const { return from_host_.touch(folder); }

  Tree& tree(Side side);
  const std::shared_ptr<PinnedTree>& workspace() const { return workspace_; }
  RemoteTree& remote() { return remote_; }
  Staging& staging() { return *staging_; }
  SandboxNames& names() { return names_; }
  SandboxEntries& entries() { return entries_; }
  Identities& identities() { return identities_; }
  OverlayFiles& files() { return files_; }
  // It is called, and must not wait, whenever a file has been staged.
  void on_staged(std::function<void()> listener) { on_staged_ = std::move(listener); }

 private:
  Status await_removals(const RelPath& path);

  const std::shared_ptr<PinnedTree> workspace_;
  Link& link_;
  RemoteTree& remote_;
  const std::unique_ptr<Staging> staging_;
  const SyncControl sync_;
  std::atomic<std::thread::id> pusher_;  // the thread for which sync waits
  RecentRemovals from_host_;
  RecentRemovals from_sandbox_;  // in folders that cross
  WorkspaceRules rules_;
  std::atomic<bool> rules_broken_ = false;
  Mutex latest_mutex_;
  Rules latest_rules_ GUARDED_BY(latest_mutex_);
  SandboxNames names_;
  SandboxEntries entries_{link_, remote_, names_};
  Identities identities_;
  OverlayFiles files_{identities_};
  std::function<void()> on_staged_;
  // Held from a check to its change, so that two calls cannot each pass and together build a
  // repository. Sync and the host's own programs change the workspace without it.
  Mutex marker_mutex_;
};

}  // namespace hermitfs::overlay
