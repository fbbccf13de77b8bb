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

  RuleInputs ignore_inputs;  // the ignore files outside the workspace
  RuleInputs index_input;
  RuleInputs other_inputs;
  bool rests_on_index = false;  // the index decides more than which paths are tracked

  // Whether the rules still hold for every path, or for those that do not ask what is tracked.
  bool is_current(bool with_index) const {
    return (!rules || ignore_inputs.are_unchanged()) &&
           (!(with_index || rests_on_index) || index_input.are_unchanged());
  }
};

}  // namespace hermitfs
