#pragma once

// A mirror's undo store holds earlier versions of the host's own files, so it outlives the sandbox.

#include <string>
#include <vector>

#include "sandbox/registry.h"

namespace hermitfs {

// Moves the store out of the sandbox's folder, which is about to be deleted. Returns a folder that
// shows each version as STEP/PATH; empty if the store held none. The sandbox must not be mounted.
Result<std::string> keep_undo(const SandboxRecord& record);

// Says what that folder is, and how to get a file back from it.
std::string explain_kept_undo(const std::string& folder);

// Oldest first.
Result<std::vector<SavedWork>> list_kept_undo();

}  // namespace hermitfs
