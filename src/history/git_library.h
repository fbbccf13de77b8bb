#pragma once

// What libgit2 does for the history: it compares and merges bytes in memory, as git would.

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"

struct git_hashsig;

namespace hermitfs::history {

// By git's rule: a NUL near the start.
bool looks_binary(std::string_view bytes);

// The id that git gives a file with these bytes, in hexadecimal.
Result<std::string> blob_id(std::string_view bytes);

// A patch's hunks, from the first "@@" on.
Result<std::string> diff_lines(std::string_view before, std::string_view after);
// A patch from "GIT binary patch" on.
Result<std::string> diff_binary(std::string_view before, std::string_view after);

// Nothing if the two changes conflict.
Result<std::optional<std::string>> merge_lines(std::string_view base, std::string_view ours,
                                               std::string_view theirs);

// A small summary of a file, to find renames by.
using Fingerprint = std::shared_ptr<git_hashsig>;
Result<Fingerprint> fingerprint_of(std::string_view bytes);
// From 0 to 100.
int similarity(const Fingerprint& a, const Fingerprint& b);

}  // namespace hermitfs::history
