#pragma once

// Fills a sandbox's root from a history, in place of a seed. It first takes a copy of that history
// as its own, so the original never changes. The record notes each stage, and so any later mount
// finishes a restore that was cut off.

#include <functional>
#include <optional>
#include <string>

#include "history/restore.h"
#include "remotesync/seed.h"
#include "sandbox/kept_history.h"

namespace hermitfs {

struct RestoreOrigin {
  NamedHistory history;
  bool is_named = false;  // by --restore; otherwise it is that of a sandbox which was lost
};

// Why nothing can be restored from it, if that is so.
Status check_restorable(const NamedHistory& history);

// Whether a sandbox that was lost is to be followed by a restored one, on a mount with `settings`.
// With the `named` origin of a --restore, it is only if that line had started the lost one too.
bool is_followed(const NamedHistory& lost, const Settings& settings,
                 const std::optional<RestoreOrigin>& named);

// The caller holds the SandboxLock.
class Restoration {
 public:
  struct Context {
    Link& link;
    Registry& registry;
    SandboxRecord& record;
    const Settings& settings;
    const Notify& notify;
    uint64_t history_quota;
    std::function<void(const SeedProgress&)> progress;
  };
  enum class Outcome {
    kNotRestored,
    kRestoredBefore,  // the root has its files from an earlier mount
    kRestored,
  };

  explicit Restoration(Context context) : context_(std::move(context)) {}

  // Without an `origin`, it only finishes what the record says is due. A root that holds files is
  // never changed.
  Result<Outcome> run(const std::optional<RestoreOrigin>& origin);

 private:
  bool is_repeat(const RestoreOrigin& origin) const;
  Result<Outcome> leave_filled_root(const std::optional<RestoreOrigin>& origin);
  Status take_over(const RestoreOrigin& from);
  Result<bool> send();
  Status announce(const history::RestoreGaps& gaps) const;
  Status store_stage(SandboxRecord::RestoreStage stage);

  const Context context_;
  SandboxRecord& record_ = context_.record;
};

}  // namespace hermitfs
