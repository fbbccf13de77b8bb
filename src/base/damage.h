#pragma once

// What is done about a stored file that turns out to be damaged: it is renamed, never deleted.

#include <cerrno>
#include <string>

namespace hermitfs {

// The code of an error that says a stored file is damaged, so that trying again cannot help.
inline constexpr int kDamaged = EUCLEAN;

// A free name for the damaged file or folder at `path`: "PATH.damaged-DATE-TIME".
std::string damaged_path(const std::string& path);

}  // namespace hermitfs
