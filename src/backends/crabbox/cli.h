#pragma once

// Finding the Crabbox CLI, and installing one for `doctor --fix`. `binary` is what --binary gave,
// or empty.

#include <string>

#include "backends/backend.h"

namespace hermitfs {

// Without `binary`, the user's own, from a checkout beside ours or from PATH. Where that is
// missing, broken or too old, the one that `doctor --fix` installed.
Result<std::string> find_crabbox(const std::string& binary);

// What `--version` prints, on one line. ENOTSUP if that is a release older than hermitfs needs.
Result<std::string> check_crabbox_version(const std::string& program);

// The way out of a Crabbox that is missing or too old, as the end of a sentence.
std::string crabbox_upgrade_advice(const std::string& binary);

// Installs a release in the state folder, unless find_crabbox() gives a usable one. Returns what it
// did.
Result<std::string> ensure_crabbox(const std::string& binary, const InstallRequest& request);

}  // namespace hermitfs
