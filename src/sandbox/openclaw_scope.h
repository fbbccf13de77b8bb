#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "sandbox/settings.h"

namespace hermitfs {

// What `openclaw config get` prints in place of a secret.
inline constexpr const char* kRedactedByOpenClaw = "__OPENCLAW_REDACTED__";

// One of OpenClaw's sandboxes, in OpenClaw's own terms.
struct OpenClawScope {
  std::string backend;
  std::string name;             // of the sandbox, on any backend but ssh
  std::string workdir;          // in the sandbox
  std::string workspace;        // on the host
  std::string agent_workspace;  // on the host; `workspace` too, if the access is "rw"
  bool read_only = false;
  bool made_by_openclaw = false;
  nlohmann::json sandbox;  // agents.defaults.sandbox, with the agent's overrides
  nlohmann::json config;   // the settings of the backend's plugin
  std::string config_key;  // where those lie in openclaw.json
};

// These two throw nlohmann::json::exception for a value of the wrong type.
Result<OpenClawScope> read_scope_file(const std::string& path);
Status apply_scope(Settings& settings, const OpenClawScope& scope);

}  // namespace hermitfs
