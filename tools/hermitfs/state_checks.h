#pragma once

// `doctor`'s checks of what hermitfs has stored on the host. They leave a damaged file as it is.

#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "doctor_report.h"
#include "sandbox/registry.h"

namespace hermitfs {

// Returns the records, unless the check fails.
Result<std::vector<SandboxRecord>> examine_registry(DoctorReport& report);

// Adds a check for each of the sandbox's files that cannot be trusted, for changes that it still
// lacks, and for a mirror that is short of watches. It adds none for the rest.
void examine_sandbox_state(const SandboxRecord& record, DoctorReport& report);

// For `sync` of a mirror's status report: an error that says which folders have no inotify watch.
Status check_watches(const nlohmann::json& sync);

}  // namespace hermitfs
