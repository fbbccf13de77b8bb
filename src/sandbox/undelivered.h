#pragma once

// Changes that write-behind has acknowledged and that a sandbox lacks, while no daemon sees to
// them.

#include <string>

#include "backends/backend.h"

namespace hermitfs {

// For copy_refused(). It is outside the sandbox's state folder, and so outlives the record.
Result<std::string> refused_folder(const SandboxRecord& record);

// EBUSY if the sandbox lacks any. The message says to mount it, and ends with `otherwise`.
Status check_delivered(const SandboxRecord& record, const std::string& otherwise = "");
// Likewise, unless a daemon is delivering them.
Status check_not_abandoned(const SandboxRecord& record);
// Likewise, for the sandbox of a dead mount.
Status check_delivered_at(const std::string& mountpoint);

// Before a record is forgotten: copies out their files, and says where.
Status keep_undelivered(const SandboxRecord& record, const Notify& notify);

}  // namespace hermitfs
