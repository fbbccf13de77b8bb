#pragma once

#include <string_view>

#include "base/rel_path.h"

namespace hermitfs::sync {

// `path` with ".conflict-" and `tag` after it, and its name cut short if it must be. A tag is 12 or
// more hexadecimal digits and dashes.
Result<RelPath> conflict_path(const RelPath& path, std::string_view tag);
// With a tag that no other call gives.
Result<RelPath> unique_conflict_path(const RelPath& path);
bool is_conflict_name(std::string_view name);

}  // namespace hermitfs::sync
