#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hermitfs {

inline constexpr std::string_view kRemoteHelperName = "git-remote-hermitfs";

// What git runs for an address hermitfs::DIR; see gitremote-helpers(7). DIR is a mount, or the
// commits that were kept from a sandbox. Returns the exit status.
int run_remote_helper(const std::vector<std::string>& arguments);

}  // namespace hermitfs
