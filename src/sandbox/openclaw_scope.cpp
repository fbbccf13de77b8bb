// OpenClaw's keys, turned into our settings.

#include "sandbox/openclaw_scope.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>

#include "backends/backend.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

using nlohmann::json;

constexpr int kScopeFileVersion = 1;
constexpr size_t kMaxScopeFileSize = 1 << 20;

constexpr const char* kFromOpenClaw = "OpenClaw";

struct PluginKey {
  const char* key;
  const char* option;  // for find_option()
};
constexpr auto kPluginKeys = std::to_array<PluginKey>({
    {"mode", "mode"},
    {"writeBehind", "write-behind"},
    {"net", "net"},
    {"command", "command"},
    {"from", "from"},
    {"gateway", "gateway"},
    {"gatewayEndpoint", "gateway-endpoint"},
    {"workspace", "openshell-workspace"},
    {"policy", "policy"},
    {"providers", "providers"},
    {"gpu", "gpu"},
    {"autoProviders", "auto-providers"},
    {"remoteAgentWorkspaceDir", "remote-agent-dir"},
    {"timeoutSeconds", "timeout"},
    {"binary", "binary"},
    {"provider", "provider"},
    {"class", "class"},
    {"ttl", "ttl"},
    {"idleTimeout", "idle-timeout"},
});

// OpenClaw's numbers may have fractions, which our durations lack.
std::string duration_text(double count, std::chrono::milliseconds unit) {
  return fmt::format("{:.0f}ms", count * static_cast<double>(unit.count()));
}

// The only number among the plugins' settings counts seconds.
std::string option_text(const json& value) {
  if (value.is_number()) return duration_text(value, 1s);
  return value.is_boolean() ? value.dump() : value.get<std::string>();
}

Status suggest_option(Settings& settings, std::string_view name, const json& value,
                      const std::string& origin) {
  if (find_option(name)->read(settings).given()) return {};
  for (const json& item : value.is_array() ? value : json::array({value}))
    TRY(apply_option(settings, name, option_text(item), origin));
  return {};
}

Status apply_plugin_keys(Settings& settings, const OpenClawScope& scope) {
  for (const auto& [key, option] : kPluginKeys) {
    // OpenClaw mirrors its own sandboxes, if at all; we only look into them.
    if (!scope.config.contains(key) || (scope.made_by_openclaw && key == std::string_view("mode")))
      continue;
    TRY(suggest_option(settings, option, scope.config[key], scope.config_key + "." + key));
  }
  return {};
}

Status apply_pruning(Settings& settings, const json& prune) {
  if (prune.contains("idleHours"))
    TRY(suggest_option(settings, "prune-idle", duration_text(prune["idleHours"], 1h),
                       "sandbox.prune.idleHours"));
  if (prune.contains("maxAgeDays"))
    TRY(suggest_option(settings, "prune-age", duration_text(prune["maxAgeDays"], 24h),
                       "sandbox.prune.maxAgeDays"));
  return {};
}

void apply_environment(Settings& settings, const json& variables) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables.items()) {
    if (value == kRedactedByOpenClaw)
      spdlog::warn("OpenClaw keeps sandbox.docker.env.{0} secret; pass it with `exec -e {0}`",
                   printable(name));
    else
      entries.push_back(name + "=" + value.get<std::string>());
  }
  if (!entries.empty()) settings.environment.suggest(std::move(entries), "sandbox.docker.env");
}

// [user@]host[:port]. OpenClaw lets it start with "ssh ", and its last colon always leads the port.
Status apply_ssh_target(Settings& settings, std::string target) {
  constexpr const char* kOrigin = "sandbox.ssh.target";
  if (target.starts_with("ssh ")) target.erase(0, 3);
  target.erase(0, target.find_first_not_of(' '));
  target.erase(target.find_last_not_of(' ') + 1);
  if (target.empty()) return Error{EINVAL, "the ssh backend needs sandbox.ssh.target"};
  if (const size_t colon = target.rfind(':'); colon != target.npos && !target.ends_with(']')) {
    TRY(suggest_option(settings, "port", target.substr(colon + 1), kOrigin));
    target.erase(colon);
  }
  std::erase_if(target, [](char c) { return c == '[' || c == ']'; });
  settings.name.set(std::move(target), kOrigin);
  return {};
}

bool has_ssh_option(const Settings::List& options, const std::string& keyword) {
  return std::ranges::any_of(*options, [&](const std::string& option) {
    return to_lower(option).starts_with(to_lower(keyword) + "=");
  });
}

// The options in the configuration file that OpenClaw writes for ssh, less the files in `flags`.
Result<std::vector<std::string>> ssh_options_of(const Settings::List& flags, const json& ssh) {
  const bool strict = ssh.value("strictHostKeyChecking", true);
  std::vector<std::string> options{
      "BatchMode=yes", fmt::format("StrictHostKeyChecking={}", strict ? "yes" : "no"),
      fmt::format("UpdateHostKeys={}", ssh.value("updateHostKeys", true) ? "yes" : "no")};
  for (const auto& [kind, keyword] :
       {std::pair<std::string, std::string>{"identity", "IdentityFile"},
        {"certificate", "CertificateFile"},
        {"knownHosts", "UserKnownHostsFile"}}) {
    if (has_ssh_option(flags, keyword)) continue;
    if (ssh.contains(kind + "Data"))
      return Error{EINVAL, fmt::format("OpenClaw keeps sandbox.ssh.{0}Data secret; use "
                                       "sandbox.ssh.{0}File instead, or give -o {1}=FILE",
                                       kind, keyword)};
    if (const std::string file = ssh.value(kind + "File", ""); !file.empty())
      options.push_back(fmt::format("{}={}", keyword, file));
  }
  if (!strict && !ssh.contains("knownHostsFile"))
    options.emplace_back("UserKnownHostsFile=/dev/null");
  if (ssh.contains("identityFile") || ssh.contains("certificateFile"))
    options.emplace_back("IdentitiesOnly=yes");
  return options;
}

Status apply_ssh_keys(Settings& settings, const json& ssh) {
  TRY(apply_ssh_target(settings, ssh.value("target", "")));
  if (ssh.contains("command"))
    TRY(suggest_option(settings, "ssh-command", ssh["command"].get<std::string>(),
                       "sandbox.ssh.command"));
  // OpenClaw skips ~/.ssh/config, where the same name might stand for another host.
  TRY(suggest_option(settings, "ssh-config", "none", kFromOpenClaw));

  // They go through -o, which quotes paths, and after the flags', since ssh takes the first value.
  const Option& ssh_option = *find_option("ssh-option");
  const Settings::List flags = ssh_option.read(settings);
  Settings configured;
  for (const std::string& option : TRY(ssh_options_of(flags, ssh)))
    TRY(apply_backend_mount_option(configured, option));
  const std::string origin = flags.given() ? flags.origin + " and sandbox.ssh" : "sandbox.ssh";
  for (const std::string& text : ssh_option.read(configured).value)
    TRY(ssh_option.apply(settings, text, origin));
  return {};
}

Result<const BackendDescriptor*> backend_named(const std::string& name) {
  for (const BackendDescriptor& backend : backend_descriptors())
    if (backend.scheme == name) return &backend;
  return Error{EINVAL, fmt::format("there is no backend '{}'", printable(name))};
}

Status apply_workspaces(Settings& settings, const OpenClawScope& scope) {
  if (scope.made_by_openclaw) {
    if (settings.workspace.given() && *settings.mode == Mode::kRemote)
      return Error{EINVAL,
                   "OpenClaw has made this sandbox already, and it is never seeded again; "
                   "leave out " +
                       settings.workspace.origin};
    settings.attach_only.set(true, "openclaw sandbox list");
    if (scope.backend != "crabbox") return {};
    return suggest_option(settings, "repository", scope.workspace, "openclaw sandbox list");
  }
  settings.workspace.suggest(scope.workspace, "sandbox.workspaceAccess");
  if (scope.sandbox.value("workspaceAccess", "none") != "none" && !scope.agent_workspace.empty())
    settings.agent_workspace.suggest(scope.agent_workspace, "sandbox.workspaceAccess");
  return {};
}

}  // namespace

Result<OpenClawScope> read_scope_file(const std::string& path) {
  const json file = json::parse(TRY(read_file(path, kMaxScopeFileSize)));
  if (file.at("version") != kScopeFileVersion)
    return Error{EINVAL, printable(path) +
                             " is from another version of the OpenClaw plugin; "
                             "link the one that came with this hermitfs"};
  const json& sandbox = file.at("sandbox");
  return OpenClawScope{
      .backend = file.at("backend"),
      .name = file.at("name"),
      .workdir = file.at("workdir"),
      .workspace = file.at("workspaceDir"),
      .agent_workspace = file.at("agentWorkspaceDir"),
      // Agents that share one mount may differ in access, which the plugin then enforces for each.
      .read_only = sandbox.at("workspaceAccess") == "ro" && sandbox.at("scope") != "shared",
      .sandbox = sandbox,
      .config = file.at("config"),
      .config_key = "plugins.entries.hermitfs.config",
  };
}

Status apply_scope(Settings& settings, const OpenClawScope& scope) {
  settings.backend = TRY(backend_named(scope.backend));
  settings.backend_origin = "sandbox.backend";
  if (scope.backend == "ssh")
    TRY(apply_ssh_keys(settings, scope.sandbox.value("ssh", json::object())));
  else
    settings.name.set(scope.name, kFromOpenClaw);
  const bool configured = scope.config.contains("remoteWorkspaceDir");
  // An OpenShell sandbox of our own has its workspace where its image says.
  if (configured || scope.made_by_openclaw || scope.backend != "openshell")
    settings.remote_dir.suggest(
        scope.workdir, configured ? scope.config_key + ".remoteWorkspaceDir" : kFromOpenClaw);
  if (scope.read_only) settings.read_only.suggest(true, "sandbox.workspaceAccess");
  TRY(apply_workspaces(settings, scope));
  TRY(apply_plugin_keys(settings, scope));
  apply_environment(settings, scope.sandbox.value("/docker/env"_json_pointer, json::object()));
  return apply_pruning(settings, scope.sandbox.value("prune", json::object()));
}

}  // namespace hermitfs
