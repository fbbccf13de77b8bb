#pragma once

#include "backends/backend.h"

namespace hermitfs {

// As `remote_dir`: the sandbox's own workspace, which its image chooses. It is also the home there,
// which relative paths start from.
inline constexpr const char* kOwnWorkspace = ".";

struct OpenShellSettings {
  Settings::Text command{"openshell"};
  Settings::Text from;
  Settings::Text gateway;
  Settings::Text gateway_endpoint;
  Settings::Text workspace;  // OpenShell's own notion
  Settings::Text policy;
  Settings::List providers;
  Settings::Text provider;  // one more; resolving moves it into `providers`
  Setting<bool> gpu;
  Setting<bool> auto_providers{true};
  Settings::Text agent_dir{"/agent"};
  Settings::Duration timeout{120s};
};

// Whether the folders of `settings` suit a sandbox with that workspace of its own.
Status check_openshell_folders(const Settings& settings, const std::string& own_workspace);

std::unique_ptr<Backend> make_openshell_backend(const Settings& settings);

}  // namespace hermitfs
