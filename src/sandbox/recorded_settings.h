#pragma once

// Settings into a sandbox's record and out of it.

#include <string>
#include <vector>

#include "sandbox/registry.h"

namespace hermitfs {

// A pending record with a new id.
Result<SandboxRecord> new_record(const Settings& settings);

std::vector<RecordedOption> options_to_record(const Settings& settings);

// As of the latest mount. It is what `recreate` and `prune` reach the sandbox with.
Result<Settings> recorded_settings(const SandboxRecord& record);

// The same, but with any program or ssh option that `asked` names in place of the recorded one.
Result<Settings> settings_to_reach(const SandboxRecord& record, const Settings& asked);

struct MergedSettings {
  Settings settings;
  std::vector<std::string> notices;
  // Why `asked` cannot be had without a recreate; empty if it can.
  std::string conflict;
};

// What a mount gets that asks for `asked` of the sandbox on `record`.
Result<MergedSettings> merge_with_record(const Settings& asked, const SandboxRecord& record);

// "`hermitfs recreate SOURCE FLAG`", ready to paste.
std::string recreate_command(const std::string& source, std::string_view flag = "");

// A sentence with the way out for a record whose provider will never answer for it.
std::string advice_to_forget(const std::string& source);

// How to reach and end the sandbox that had the record `id`, once that record is no more.
std::string advice_for_unrecorded(const std::string& id);

}  // namespace hermitfs
