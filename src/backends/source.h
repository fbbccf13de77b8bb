#pragma once

#include <string>

#include "sandbox/settings.h"

namespace hermitfs {

// Sets the backend and the sandbox's name, or its SSH target, port and path. It only takes SOURCE
// apart: resolve_settings() checks the pieces.
Status apply_source(Settings& settings, const std::string& source);

}  // namespace hermitfs
