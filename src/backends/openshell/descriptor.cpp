// The OpenShell backend's options, and their checks.

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "backends/openshell/openshell.h"
#include "backends/setting_checks.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// The CLI reads these itself. Recording them keeps `prune` on the same gateway in another shell.
void suggest_variable(Settings::Text& setting, const char* variable) {
  if (const char* value = std::getenv(variable); value != nullptr && *value != '\0')
    setting.suggest(value, fmt::format("${}", variable));
}

Status check_openshell_name(const Settings::Text& name) {
  if (name->size() <= 19 && matches_regex(*name, "[a-z0-9]+(-[a-z0-9]+)*")) return {};
  return invalid_setting(name,
                         "is not a name that OpenShell takes: use 1 to 19 of a-z, 0-9 and single "
                         "hyphens between them");
}

void merge_providers(OpenShellSettings& openshell) {
  Settings::List& providers = openshell.providers;
  if (const Settings::Text one = std::exchange(openshell.provider, {}); one.given()) {
    providers.value.push_back(*one);
    providers.origin = one.origin;
  }
  std::vector<std::string> distinct;
  for (const std::string& names : *providers) {
    std::istringstream list(names);
    for (std::string name; std::getline(list, name, ',');)
      if (!name.empty() && std::ranges::count(distinct, name) == 0) distinct.push_back(name);
  }
  providers.value = std::move(distinct);
}

// Whether it lies in the sandbox's own workspace can be told only once there is a sandbox.
Status require_absolute(Settings::Text& folder) {
  if (!folder->starts_with('/') || normal_path(*folder) == "/")
    return invalid_setting(
        folder, "must be an absolute path under /sandbox, /agent or the image's WORKDIR");
  folder.value = normal_path(*folder);
  return {};
}

Status refuse_mirrored_agent_folder(const Settings& settings, const std::string& own_workspace) {
  const Settings::Text& agent_dir = settings.section<OpenShellSettings>().agent_dir;
  const std::string& root =
      *settings.remote_dir == kOwnWorkspace ? own_workspace : *settings.remote_dir;
  if (*settings.mode == Mode::kRemote || settings.agent_workspace->empty() ||
      !folder_contains(root, *agent_dir))
    return {};
  return invalid_setting(
      agent_dir,
      "lies in the workspace, so it would be mirrored back; give a --remote-dir beside it");
}

Status resolve_openshell(Settings& settings) {
  OpenShellSettings& openshell = settings.section<OpenShellSettings>();
  suggest_variable(openshell.gateway, "OPENSHELL_GATEWAY");
  suggest_variable(openshell.gateway_endpoint, "OPENSHELL_GATEWAY_ENDPOINT");
  suggest_variable(openshell.workspace, "OPENSHELL_WORKSPACE");
  TRY(check_openshell_name(settings.name));
  if (openshell.workspace.given()) TRY(check_openshell_name(openshell.workspace));
  if (*openshell.timeout < 1s)
    return Error{EINVAL, openshell.timeout.origin + ": the timeout must be at least 1s"};
  make_program_absolute(openshell.command.value);
  make_absolute(openshell.policy.value);
  if (openshell.from->starts_with('.')) make_absolute(openshell.from.value);
  merge_providers(openshell);

  if (!settings.mode.given() && !settings.workspace->empty() && !*settings.attach_only)
    settings.mode.value = Mode::kMirror;
  if (settings.remote_dir->empty())
    settings.remote_dir.value = kOwnWorkspace;
  else
    TRY(require_absolute(settings.remote_dir));
  TRY(require_absolute(openshell.agent_dir));
  return refuse_mirrored_agent_folder(settings, "/sandbox");
}

void restore_openshell(Settings& settings, const SandboxRecord& record) {
  if (*settings.remote_dir == kOwnWorkspace && record.was_served())
    settings.remote_dir.value = record.root_path;
  // A folder that may not suit the image may be why no mount has succeeded. It counts as not given,
  // so that the next mount does not inherit it.
  if (record.root_id == FileId() && (settings.section<OpenShellSettings>().from.given() ||
                                     !check_openshell_folders(settings, "/sandbox")))
    settings.remote_dir.origin.clear();
}

}  // namespace

Status check_openshell_folders(const Settings& settings, const std::string& own_workspace) {
  std::vector<std::string> tops{"/sandbox", "/agent"};
  if (own_workspace != "/" && std::ranges::count(tops, own_workspace) == 0)
    tops.insert(tops.begin(), own_workspace);
  for (Settings::Text folder :
       {settings.remote_dir, settings.section<OpenShellSettings>().agent_dir})
    if (folder.given()) TRY(require_below(folder, tops));
  if (*settings.remote_dir == kOwnWorkspace && own_workspace == "/")
    return Error{EINVAL, "the sandbox has no workspace of its own; give --remote-dir /sandbox"};
  return refuse_mirrored_agent_folder(settings, own_workspace);
}

BackendDescriptor describe_openshell() {
  using enum Option::Persistence;
  using Own = OpenShellSettings;
  return {
      .scheme = "openshell",
      .source_syntax = "openshell://NAME",
      .traits = {.costs_money = true, .provides_terminals = true},
      .options = {{"command", "PROGRAM", &Own::command, kSticky, "The OpenShell CLI (openshell)"},
                  {"from", "IMAGE", &Own::from, kFixed,
                   "What a new sandbox is made from (the gateway's default image)"},
                  {"gateway", "NAME", &Own::gateway, kFixed, "The OpenShell gateway"},
                  {"gateway-endpoint", "URL", &Own::gateway_endpoint, kSticky,
                   "The gateway's address"},
                  {"openshell-workspace", "NAME", &Own::workspace, kFixed,
                   "OpenShell's own workspace, which holds the sandbox"},
                  {"policy", "FILE", &Own::policy, kFixedFile, "The policy file for a new sandbox"},
                  {"providers", "NAME[,NAME]", &Own::providers, kCreation,
                   "OpenShell providers to attach to a new sandbox (--provider adds one)"},
                  {"provider", "NAME", &Own::provider, kAlias, ""},
                  {"gpu", "", &Own::gpu, kCreation, "Ask for a GPU"},
                  {"auto-providers", "", &Own::auto_providers, kCreation,
                   "Let OpenShell create missing providers (on)"},
                  {"remote-agent-dir", "PATH", &Own::agent_dir, kSticky,
                   "The agent workspace's folder in the sandbox (/agent)"},
                  {"timeout", "DURATION", &Own::timeout, kSticky,
                   "How long an OpenShell call may take (120s), except for creating and starting"}},
      .resolve = resolve_openshell,
      .create = make_openshell_backend,
      .advice_without_record =
          "Its OpenShell sandbox may be running: see `openshell sandbox list`. Mount it by its "
          "name, and end it with `openshell sandbox delete`",
      .restore = restore_openshell,
  };
}

}  // namespace hermitfs
