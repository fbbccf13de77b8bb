#pragma once

// The end of a sandbox: `recreate` and `prune`.

#include <functional>
#include <optional>
#include <string>

#include "sandbox/registry.h"
#include "sandbox/saved_work.h"

namespace hermitfs {

struct RemovalOptions {
  bool discard = false;   // save nothing
  bool forget = false;    // drop the record, and neither ask nor change the sandbox
  bool end_jobs = false;  // otherwise a sandbox in which a job runs is refused
  // The next sandbox of that source starts afresh, even if this one was lost.
  bool starts_afresh = false;
  // Asked once the sandbox's lock is held, since it may have been used meanwhile.
  std::function<bool(const SandboxRecord&)> still_wanted;
  Notify notify;
  // The command line's settings, for settings_to_reach().
  Settings reach_with;
};

struct Removal {
  enum class Outcome {
    kUnknown,    // it is not on record
    kKept,       // `still_wanted` said no
    kForgotten,  // only the record went: by `forget`, or since hermitfs did not make it
    kRemoved,
  };
  Outcome outcome;
  std::string saved;  // the archive of its work, if there was any
  KeptHistory kept;
};

// A mounted one is refused. After any failure it stays on record, for a retry.
Result<Removal> remove_sandbox(Registry& registry, const std::string& source,
                               const RemovalOptions& options);

// Why `prune` would remove it at `now`, if it would. Whether it is mounted is not considered.
// The provider is asked about a lease that seems to have expired.
std::optional<std::string> prune_reason(const SandboxRecord& record, const Settings& settings,
                                        WallTime now);

}  // namespace hermitfs
