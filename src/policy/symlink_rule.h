#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/rel_path.h"

namespace hermitfs {

// The target that the host may see for the symlink at `link`, or nothing if it could lead out of
// the tree. It must be relative, with ".." only at its start and no more of them than the link is
// deep. An absolute target at or below `root` (absolute itself) is made relative first.
std::optional<std::string> contained_target(const RelPath& link, std::string_view target,
                                            std::string_view root);

}  // namespace hermitfs
