#pragma once

#include <memory>
#include <string>
#include <vector>

#include "policy/ignore_edits.h"
#include "policy/repository.h"
#include "policy/rule_inputs.h"

namespace hermitfs {

// A work tree on the host, as its git files stand.
struct HostRepository {
  // Reads the one that starts at `top` in the workspace `root`. For the root that is the repository
  // around it, if there is one. It runs git, though no hook, monitor or program of the workspace.
  static HostRepository read(const std::string& root, const RelPath& top, IgnoreEdits& edits);

  // Null for a subfolder that git would not take for a repository.
  std::shared_ptr<const Repository> rules;
  std::vector<RelPath> hook_paths;
  std::vector<RelPath> protected_paths;

  RuleInputs ignore_inputs;  // the index, and the ignore files outside the workspace
  RuleInputs other_inputs;
};

}  // namespace hermitfs
