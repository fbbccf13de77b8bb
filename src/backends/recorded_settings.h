#pragma once

// Settings into a sandbox's record and out of it.

#include <string>
#include <vector>

#include "backends/registry.h"

namespace hermitfs {

// A pending record with a new id.
Result<SandboxRecord> new_record(const Settings& settings);

std::vector<RecordedOption> options_to_record(const Settings& settings);

// As of the latest mount. It is what `recreate` and `prune` reach the sandbox with.
Result<Settings> recorded_settings(const SandboxRecord& record);

struct MergedSettings {
  Settings settings;
  std::vector<std::string> notices;
  // Why `asked` cannot be had without a recreate; empty if it can.
  std::string conflict;
};

// What a mount gets that asks for `asked` of the sandbox on `record`.
Result<MergedSettings> merge_with_record(const Settings& asked, const SandboxRecord& record);

// "`hermitfs recreate SOURCE`", ready to paste.
std::string recreate_command(const std::string& source);

}  // namespace hermitfs
