#pragma once

// The names that the rules know without being told. Each function judges the last name of a path
// that is not the root, in folded case, and leaves the folders above to its caller.

#include <algorithm>
#include <array>
#include <string_view>

#include "policy/folded_path.h"

namespace hermitfs {

// A folder that holds one of these is a Python environment or a cache, whatever its name.
inline constexpr std::string_view kPythonMarker = "pyvenv.cfg";
inline constexpr std::string_view kCacheMarker = "CACHEDIR.TAG";
inline constexpr std::array kDependencyMarkers{kPythonMarker, kCacheMarker};
inline constexpr std::string_view kNodeModules = "node_modules";

inline bool is_dependency_marker(std::string_view name) {
  return std::ranges::find(kDependencyMarkers, name) != kDependencyMarkers.end();
}

// Each side's own, even if git tracks it.
bool is_secret_name(std::string_view name);
bool is_home_cache(FoldedNames path);
// Each side's own, unless git tracks it.
bool is_credential(FoldedNames path, bool is_folder);

// Held: a tool on the host may act on it unasked.
bool is_tool_file(FoldedNames path);
// Held too, since any tool may own it. `name` is as spelled: on a disk that ignores case, another
// spelling of .gitignore would change that file without being taken for it.
bool is_unknown_dot_name(std::string_view name, bool is_file);

// Protected.
bool is_version_control_name(std::string_view name);
bool is_host_settings_name(std::string_view name);

}  // namespace hermitfs
