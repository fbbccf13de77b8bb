#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "policy/rules.h"
#include "sync/sync_state.h"

namespace hermitfs::overlay {

// What the sandbox keeps for itself in the folders that cross, as sync has heard of it and as the
// mount has changed it since. With it, the mount lists those folders without asking the sandbox.
// Nothing is recorded of what crosses, or of what lies deeper. Thread-safe.
class SandboxNames {
 public:
  // Why a name is the sandbox's.
  enum class Cause : uint8_t {
    kRules,
    // The rules let the name cross, but not this entry: a link to a held file, a FIFO.
    kEntry,
    // Likewise, and it outweighs a folder of the host's: the sandbox has made it a venv, say.
    kContent,
  };

  struct Name {
    uint32_t type = 0;
    Cause cause = Cause::kRules;
    bool heard = true;     // from sync, which will then also tell of its end
    bool removed = false;  // through the mount, and sync is yet to say so
    bool operator==(const Name&) const = default;
  };

  // After each change, `listener` gets the path at and below which the mount may now show something
  // else. Set it before any other call.
  void on_changed(std::function<void(const RelPath&)> listener) {
    on_changed_ = std::move(listener);
  }

  // See sync::Engine::on_planned(). True if it gives a folder its first name.
  bool hear(const Rules& rules, const sync::Row& row, bool held);

  // The mount's own changes in the sandbox.
  void made(const RelPath& path, uint32_t mode, Cause cause);
  void removed(const RelPath& path);
  void moved_folder(const RelPath& from, const RelPath& to);

  std::optional<Name> find(const RelPath& path) const;
  // Nothing for a folder in which the sandbox keeps nothing.
  std::optional<std::map<std::string, Name, std::less<>>> names_in(const RelPath& folder) const;
  bool has_any_within(const RelPath& folder) const;
  // The folders that have names, the shallowest first.
  std::vector<RelPath> folders(size_t limit) const;
  // The folders at and above `path` that are the sandbox's.
  std::vector<std::pair<RelPath, Cause>> exceptions_along(const RelPath& path) const;

  // Whether the entries of both sides, taken together, are those of git's metadata.
  bool is_git_folder(const RelPath& folder) const;
  // A folder that the sandbox has removed, and that the host has still.
  bool is_dropped(const RelPath& folder) const;
  void set_dropped(const RelPath& folder, bool dropped);

 private:
  using Names = std::map<std::string, Name, std::less<>>;

  void set(const RelPath& path, const std::optional<Name>& name) REQUIRES(mutex_);
  const Name* recorded(const RelPath& path) const REQUIRES(mutex_);
  void mark_dropped(const RelPath& folder, bool dropped) REQUIRES(mutex_);
  bool has_git_shape(const RelPath& folder) const REQUIRES(mutex_);
  // Runs `work` under the lock, and then tells the listener of `changed_`.
  template <class Work>
  void change(const Work& work);

  std::function<void(const RelPath&)> on_changed_;
  mutable Mutex mutex_;
  std::map<RelPath, Names> folders_ GUARDED_BY(mutex_);
  std::map<RelPath, Cause> exceptions_ GUARDED_BY(mutex_);
  std::map<RelPath, std::set<std::string>> git_markers_ GUARDED_BY(mutex_);
  std::set<RelPath> dropped_ GUARDED_BY(mutex_);
  std::vector<RelPath> changed_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs::overlay
