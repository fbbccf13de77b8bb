#pragma once

// What hermitfs puts into info/exclude, on either side.

#include <string>
#include <string_view>

#include "base/result.h"
#include "policy/rules.h"

namespace hermitfs::git {

// The lines of an ignore file as they apply below `way`, a folder such as "apps/web/", for an
// ignore file in that folder.
std::string patterns_below(std::string_view text, std::string_view way);

// The sandbox's info/exclude. Its git sees none of the ignore files outside the workspace, and a
// commit of what they ignore could not come home. `rules` must have their GitSummary.
std::string sandbox_excludes(const Rules& rules, const std::string& workspace);

// Keeps the temporary files of sync and `pull` out of the host's `git status` and `git add`.
Status exclude_temporary_files(const std::string& workspace);

}  // namespace hermitfs::git
