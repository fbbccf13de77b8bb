#pragma once

// How the registry is stored, how damage to it is found, and how it is rebuilt. Each record is kept
// twice, with a checksum: in a row of registry.db, and in a file in the sandbox's state folder.
// Callers hold the registry's lock.

#include <string>
#include <vector>

#include "base/database.h"
#include "sandbox/registry.h"

namespace hermitfs {

// Reads all of it. kDamaged if the file or a row is unsound, or a record with a copy is missing.
Result<Database> open_registry_file(const std::string& path);

// Ordered by source.
Result<std::vector<SandboxRecord>> read_records(Database& database);
Result<std::optional<SandboxRecord>> read_record(Database& database, const std::string& source);
Status write_record(Database& database, const SandboxRecord& record);
Status write_archive(Database& database, const std::string& path, const std::string& source);

// Sets the damaged file aside, and makes a new one from the copies and the rows that are sound. It
// deletes nothing, and tells `notify` what happened.
Result<Database> rebuild_registry_file(const std::string& path, const Notify& notify);

// A sentence for each state folder that no record owns.
Result<std::vector<std::string>> describe_unrecorded(Database& database);

}  // namespace hermitfs
