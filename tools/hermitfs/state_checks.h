#pragma once

// `doctor`'s checks of what hermitfs has stored on the host. They leave a damaged file as it is.

#include <vector>

#include "doctor_report.h"
#include "sandbox/registry.h"

namespace hermitfs {

// Returns the records, unless the check fails.
Result<std::vector<SandboxRecord>> examine_registry(DoctorReport& report);

// Adds a check for each of the sandbox's files that cannot be trusted, and none for the rest.
void examine_sandbox_state(const SandboxRecord& record, DoctorReport& report);

}  // namespace hermitfs
