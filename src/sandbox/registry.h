#pragma once

// What hermitfs knows about its sandboxes, between mounts and across crashes.

#include <sys/types.h>

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "base/database.h"
#include "base/fields.h"
#include "sandbox/sandbox.h"
#include "sandbox/settings.h"
#include "tree/attr.h"

namespace hermitfs {

WallTime wall_time_now();
// "2030-01-31T12:00:00Z".
std::string format_time(WallTime time);
inline WallTime time_from_seconds(int64_t seconds) {
  return WallTime(std::chrono::seconds(seconds));
}
inline int64_t seconds_of(WallTime time) { return time.time_since_epoch().count(); }

struct RecordedOption {
  std::string name;
  std::vector<std::string> texts;
  std::string origin;
  HERMITFS_FIELDS(name, texts, origin)
};

struct SandboxRecord {
  enum class State {
    kPending,  // stored before any call to the provider, which may or may not have made it
    kReady,
    kRemoving,         // its work is saved; use is refused until the removal succeeds
    kRemovingPending,  // likewise, for one that never got ready
  };

  std::string source;
  std::string id;  // on Crabbox, the lease's
  State state = State::kPending;
  std::vector<RecordedOption> options;
  std::string policy_digest;
  int64_t created_s = 0;
  int64_t used_s = 0;
  int64_t expires_s = 0;  // 0 for never
  // hermitfs made the machine, or on an SSH host the folder, and so may remove it.
  bool owned = false;
  std::string provider_id;  // OpenShell's, which tells a sandbox from a namesake
  // A seed straight into the root is due or half done.
  bool seeding = false;
  std::string seeded_from;
  // Empty until the sandbox has first been served, so before that it can hold no work.
  std::string root_path;
  FileId root_id;
  std::string agent_folder;  // in the sandbox, from the moment that hermitfs starts to fill it
  bool agent_sent = false;
  FileId agent_folder_id;  // on an SSH host, once it is filled
  std::string provider;    // the one that Crabbox chose, if the user named none
  // `expires_s` is the deletion itself. Otherwise it may be an idle deadline, which use moves on.
  bool expiry_is_final = false;
  HERMITFS_FIELDS(source, id, state, options, policy_digest, created_s, used_s, expires_s, owned,
                  provider_id, seeding, seeded_from, root_path, root_id, agent_folder, agent_sent,
                  agent_folder_id, provider, expiry_is_final)

  bool removing() const { return state == State::kRemoving || state == State::kRemovingPending; }
  bool never_ready() const { return state == State::kPending || state == State::kRemovingPending; }
  bool was_served() const { return !root_path.empty(); }
  bool has_expired(WallTime now) const { return expires_s != 0 && seconds_of(now) >= expires_s; }
  bool is_past_deletion(WallTime now) const { return expiry_is_final && has_expired(now); }
  // Its own folders on the host, made if missing.
  Result<std::string> state_folder() const;
  Result<std::string> cache_folder() const;
  // The first of these, without making it.
  Result<std::string> state_path() const;
  // In the state folder: what the seed held.
  Result<std::string> manifest_path() const;
};
std::string_view name_of(SandboxRecord::State state);

// An archive of work, which outlives its sandbox.
struct SavedWork {
  std::string source;
  std::string path;
  WallTime time;
};

// One thread at a time may use an object. Each call is atomic among processes, and on the disk
// when it returns. One that finds the registry damaged rebuilds it, logs a warning and goes on.
class Registry {
 public:
  // `notify`, if given, hears in place of the log of a rebuild during this call.
  static Result<Registry> open(const Notify& notify = {});
  // kDamaged if open() would have to rebuild it.
  static Status check();

  Result<std::optional<SandboxRecord>> find(const std::string& source);
  Result<std::vector<SandboxRecord>> all();
  // A sentence for each sandbox whose state folder has outlived its record.
  Result<std::vector<std::string>> unrecorded();
  Status store(const SandboxRecord& record);
  // Changes nothing but the time of last use.
  Status touch(const SandboxRecord& record);
  // Deletes its folders on the host, and then the record.
  Status forget(const SandboxRecord& record);

  // Where the sandbox's archive belongs. It is listed from now on, whenever a file is there.
  Result<std::string> reserve_archive(const SandboxRecord& record);
  // Oldest first.
  Result<std::vector<SavedWork>> saved_work();

 private:
  explicit Registry(std::string path) : path_(std::move(path)) {}
  // Runs `work` under the registry's lock, and again after a rebuild if it meets damage.
  template <class Work>
  std::invoke_result_t<Work, Database&> use(Work work, const Notify& notify = {});

  std::string path_;
  std::optional<Database> database_;
  ino_t inode_ = 0;  // of database_'s file, which another process may set aside
};

// A record, held by whoever has its lock (see SandboxLock).
struct Reservation {
  Registry& registry;
  SandboxRecord& record;
  int lock;  // for RunOptions::inherited_lock

  Status store() const { return registry.store(record); }
};

}  // namespace hermitfs
