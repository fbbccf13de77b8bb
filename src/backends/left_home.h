#pragma once

// What a seed left on the host, kept in the sandbox's state folder for `status` on later mounts.

#include <string>
#include <vector>

#include "base/result.h"
#include "tree/rules.h"

namespace hermitfs {

Status store_left_home(const std::string& state_folder, std::vector<LeftOut> paths);
// Empty if there was no seed.
std::vector<LeftOut> load_left_home(const std::string& state_folder);

}  // namespace hermitfs
