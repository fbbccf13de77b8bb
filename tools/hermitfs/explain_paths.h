#pragma once

// The part of `explain` that says which rule applies to a path.

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "sandbox/registry.h"

namespace hermitfs {

// A path on the host, and the sandbox whose mount or workspace it lies in.
struct PathLocation {
  // `path` need not exist. Without such a sandbox, it is taken for a workspace itself.
  static Result<PathLocation> of(const std::string& path, Registry& registry);
  static Result<PathLocation> top_of(const SandboxRecord& record);

  std::optional<SandboxRecord> record;
  std::string workspace;  // empty if the sandbox has none
  RelPath inside;
};

// For each path, which starts at `place`: its class, the rule, and the line that would allow it.
Result<nlohmann::ordered_json> explain_paths(const PathLocation& place,
                                             const std::vector<std::string>& paths);
void print_explained_paths(const nlohmann::ordered_json& paths);

}  // namespace hermitfs
