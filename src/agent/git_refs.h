#pragma once

#include <string>

#include "wire/git_messages.h"

namespace hermitfs {

// The refs of the repository at `root`/.git, from git's files. It finds none where .git is a file
// or keeps its refs in a reftable, and leaves out those that would not fit a message.
GitRefs read_git_refs(const std::string& root);

}  // namespace hermitfs
