#pragma once

#include "policy/git_config.h"

namespace hermitfs {

// True if this setting cannot make git run a program, read or write a file outside the repository,
// or use the network by itself. It is an allowlist, so an unknown key is never harmless.
bool is_harmless(const GitSetting& setting);

}  // namespace hermitfs
