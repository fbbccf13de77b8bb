#pragma once

#include "policy/git_config.h"

namespace hermitfs {

// True if this setting cannot make git run a program, read or write a file outside the repository,
// or use the network by itself. It is an allowlist, so an unknown key is never harmless.
bool is_harmless(const GitSetting& setting);

// For a setting that is not harmless: true if git would misread the repository without it, or take
// other bytes from it or send them elsewhere. Any other such setting can simply be hidden.
bool changes_meaning(const GitSetting& setting);

}  // namespace hermitfs
