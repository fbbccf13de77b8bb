#pragma once

// Installing a Crabbox release in the state folder, for `doctor --fix`.

#include <string>

#include "base/https.h"

namespace hermitfs {

struct CrabboxRelease {
  std::string url;     // of a tar.gz with `crabbox` at its top
  std::string sha256;  // of that file, in lower case
};

// For this machine's CPU.
CrabboxRelease pinned_crabbox_release();

// Returns the program's path. Nothing is unpacked before its digest is checked. The folder appears,
// or replaces an earlier one, only once it is whole and on the disk and its program has run.
Result<std::string> install_crabbox(const CrabboxRelease& release,
                                    const DownloadProgress& progress);

}  // namespace hermitfs
