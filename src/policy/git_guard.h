#pragma once

#include <memory>
#include <vector>

#include "policy/git_checks.h"
#include "tree/tree.h"

namespace hermitfs {

// The sandbox's workspace, made safe for the host's git: inside git metadata, the files that could
// make git run a program or leave the mount are served only as checked snapshots.
class GitGuard : public Tree {
 public:
  // `inner` must outlive it.
  static std::unique_ptr<GitGuard> create(Tree& inner, GitGuardOptions options);

  // The files that were looked at and are withheld from git, whole or in part: at most 100, sorted
  // by path.
  virtual std::vector<GitRefusal> refusals() const = 0;
};

}  // namespace hermitfs
