#pragma once

// What hermitfs stores about one sandbox. sandbox/registry.h keeps the records.

#include <string>
#include <vector>

#include "backends/options.h"
#include "base/fields.h"
#include "tree/attr.h"

namespace hermitfs {

using WallTime = std::chrono::sys_seconds;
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

  enum class RestoreStage {
    kNone,
    kDue,  // the sandbox's history is that of the old one, and the root is yet to be filled from it
    kSent,  // whatever the root holds came from there, but no mount has started on it yet
  };

  std::string source;
  std::string id;  // letters, digits and underscores; a lease's id where there is one
  State state = State::kPending;
  std::vector<RecordedOption> options;
  std::string policy_digest;  // of the file that a kFixedFile option names
  int64_t created_s = 0;
  int64_t used_s = 0;
  int64_t expires_s = 0;  // 0 for never
  // hermitfs made the machine, or on a shared machine the folder, and so may remove it.
  bool owned = false;
  std::string provider_id;  // the provider's id, which tells the sandbox from one of the same name
  // A seed in place, which is not atomic, is due or half done.
  bool seeding = false;
  std::string seeded_from;
  // Empty until a mount has first served the sandbox. Before that it can hold no work.
  std::string root_path;
  FileId root_id;
  std::string agent_folder;  // in the sandbox, from the moment that hermitfs starts to fill it
  bool agent_sent = false;
  FileId agent_folder_id;  // on a shared machine, once it is filled
  std::string provider;    // the one that the backend's CLI chose, if the user named none
  // `expires_s` is the deletion itself. Otherwise it may be an idle deadline, which use moves on.
  bool expiry_is_final = false;
  RestoreStage restore_stage = RestoreStage::kNone;
  std::string restored_from;  // a source
  HERMITFS_FIELDS(source, id, state, options, policy_digest, created_s, used_s, expires_s, owned,
                  provider_id, seeding, seeded_from, root_path, root_id, agent_folder, agent_sent,
                  agent_folder_id, provider, expiry_is_final, restore_stage, restored_from)

  bool removing() const { return state == State::kRemoving || state == State::kRemovingPending; }
  bool never_ready() const { return state == State::kPending || state == State::kRemovingPending; }
  bool was_served() const { return !root_path.empty(); }
  bool has_expired(WallTime now) const { return expires_s != 0 && seconds_of(now) >= expires_s; }
  bool is_past_deletion(WallTime now) const { return expiry_is_final && has_expired(now); }
  // Its own folders on the host, made if missing.
  Result<std::string> state_folder() const;
  Result<std::string> cache_folder() const;
  // The state folder, without making it.
  Result<std::string> state_path() const;
  // The history's folder, in the state folder. It is not made.
  Result<std::string> history_path() const;
};
std::string_view name_of(SandboxRecord::State state);

// Includes defaults, so that a replay is the same after an upgrade that changes one.
std::vector<RecordedOption> options_to_record(const Settings& settings);

// The part of the registry that backends use.
class RecordStore {
 public:
  virtual ~RecordStore() = default;
  virtual Status store(const SandboxRecord& record) = 0;
  // Deletes the sandbox's folders on the host, and then the record.
  virtual Status forget(const SandboxRecord& record) = 0;
  virtual Result<bool> is_mounted(const SandboxRecord& record) = 0;
};

// A record whose SandboxLock this process holds, so that it may change it.
struct LockedRecord {
  RecordStore& registry;
  SandboxRecord& record;
  int lock_fd;  // for RunOptions::inherited_lock

  Status store() const { return registry.store(record); }
};

// "`hermitfs recreate SOURCE FLAG`", ready to paste.
std::string recreate_command(const std::string& source, std::string_view flag = "");

// A sentence with the way out for a record whose provider will never answer for it.
std::string advice_to_forget(const std::string& source);

}  // namespace hermitfs
