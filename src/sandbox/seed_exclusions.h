#pragma once

// What a seed left on the host, kept in the sandbox's state folder for `status` on later mounts.

#include <string>
#include <vector>

#include "base/result.h"
#include "policy/rules.h"

namespace hermitfs {

Status store_seed_exclusions(const std::string& state_folder, std::vector<LeftOut> paths);
// Empty if there was no seed.
std::vector<LeftOut> load_seed_exclusions(const std::string& state_folder);

}  // namespace hermitfs
