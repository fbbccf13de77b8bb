#pragma once

#include <string>
#include <vector>

#include "tree/tree.h"
#include "wire/deferred_messages.h"

namespace hermitfs {

// Makes plain files below `folder` that hold what these changes would have written, so that a
// person can get at the bytes. What the sandbox has already of such a file is read from `sandbox`,
// unless that is null. It goes on after a failure, and returns the first. The folder appears whole,
// and if it is there already, nothing is done.
Status copy_refused(const std::vector<msg::Deferred>& changes, Tree* sandbox,
                    const std::string& folder);

}  // namespace hermitfs
