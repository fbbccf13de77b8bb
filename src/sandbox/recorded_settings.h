#pragma once

// Settings into a sandbox's record and out of it.

#include <string>
#include <vector>

#include "backends/record.h"

namespace hermitfs {

// A pending record with a new id.
Result<SandboxRecord> new_record(const Settings& settings);

// The latest mount's settings, with which `recreate` and `prune` reach the sandbox.
Result<Settings> recorded_settings(const SandboxRecord& record);

// The same, except for the kConnection and kSticky options that `asked` gives.
Result<Settings> settings_to_reach(const SandboxRecord& record, const Settings& asked);

struct MergedSettings {
  Settings settings;
  std::vector<std::string> notices;
  // Why `asked` cannot be had without a recreate; empty if it can.
  std::string conflict;
};

// What a mount gets that asks for `asked` of the sandbox on `record`. One that `adopts` may make a
// mirror of it, whatever it has been.
Result<MergedSettings> merge_with_record(const Settings& asked, const SandboxRecord& record,
                                         bool adopts = false);

// How to reach and end the sandbox that had the record `id`, once that record is no more.
std::string advice_for_unrecorded(const std::string& id);

}  // namespace hermitfs
