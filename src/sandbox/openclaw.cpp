// Finds the sandbox that OpenClaw's configuration gives an agent. Every value comes from OpenClaw's
// CLI, which also turns the older agents.list into agents.entries. The rules for overrides and for
// names are those of OpenClaw 2026.9.6.

#include "sandbox/openclaw.h"

#include <fmt/format.h>

#include <filesystem>

#include "base/crypto.h"
#include "base/text.h"
#include "base/xdg.h"
#include "sandbox/locks.h"
#include "sandbox/openclaw_scope.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/registry.h"
#include "transport/cli_output.h"

namespace hermitfs {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kSharedScope = "shared";

std::string error_text_in(const json& answer, const ProgramResult& finished) {
  if (!answer.contains("error"))
    return finished.err.substr(0, finished.err.find_last_not_of('\n') + 1);
  std::string text = answer["error"].value("message", "");
  for (const json& issue : answer.value("issues", json::array()))
    text += fmt::format("; {}: {}", issue.value("path", ""), issue.value("message", ""));
  return text;
}

// A key that is not set reads as an empty object.
Result<json> ask_openclaw(const OpenClawCli& cli, std::vector<std::string> arguments) {
  const std::string command = fmt::format("`openclaw {}`", fmt::join(arguments, " "));
  arguments.emplace_back("--json");
  const ProgramResult finished = TRY(cli(arguments));
  json answer = json_in_output(finished.out);
  if (finished.status == 0 && !answer.is_null()) return answer;
  const std::string error_text = error_text_in(answer, finished);
  if (error_text.starts_with("Config path is valid but unset") ||
      error_text.starts_with("Unknown config path"))
    return json::object();
  return Error{EIO, fmt::format("{} failed: {}", command,
                                error_text.empty() ? "it printed no JSON" : printable(error_text))};
}

// Keys override one by one, and variables merge. A shared sandbox cannot follow any single agent.
json with_overrides(json sandbox, json overrides) {
  if (overrides.value("scope", sandbox.value("scope", "agent")) == kSharedScope)
    for (const char* key : {"docker", "ssh", "browser", "prune"}) overrides.erase(key);
  if (!sandbox.contains("/docker/env"_json_pointer)) sandbox["docker"]["env"]["LANG"] = "C.UTF-8";
  // Binds add up, so an agent's empty list takes none away.
  if (!sandbox["docker"].value("binds", json::array()).empty() && overrides.contains("docker"))
    overrides["docker"].erase("binds");
  sandbox.merge_patch(overrides);
  return sandbox;
}

Result<json> sandbox_config_of(const OpenClawCli& cli, const std::string& agent) {
  const json agents = TRY(ask_openclaw(cli, {"config", "get", "agents"}));
  const json entries = agents.value("entries", json{{"main", json::object()}});
  std::vector<std::string> known;
  for (const auto& [id, entry] : entries.items()) {
    if (to_lower(id) == agent)
      return with_overrides(agents.value("/defaults/sandbox"_json_pointer, json::object()),
                            entry.value("sandbox", json::object()));
    known.push_back(printable(id));
  }
  return Error{ENOENT, fmt::format("OpenClaw has no agent '{}'; it has {}", printable(agent),
                                   fmt::join(known, ", "))};
}

Status refuse_unsupported(const json& sandbox) {
  const auto refusal = [](const std::string& why) { return Error{ENOTSUP, why}; };
  const std::string backend = sandbox.value("backend", "docker");
  if (sandbox.value("mode", "off") == "off")
    return refusal("this agent has no sandbox: its sandbox.mode is off");
  if (backend == "hermitfs")
    return refusal("the hermitfs plugin mounts this agent's sandbox; `hermitfs list` shows where");
  if (backend != "ssh" && backend != "openshell" && backend != "crabbox")
    return refusal(
        fmt::format("this agent's sandbox.backend is {}; only ssh, openshell and "
                    "crabbox can be mounted",
                    printable(backend)));
  if (!sandbox.value("/docker/binds"_json_pointer, json::array()).empty())
    return refusal("a remote sandbox cannot have sandbox.docker.binds; remove that setting");
  if (sandbox.value("/browser/enabled"_json_pointer, false))
    return refusal("a remote sandbox has no browser; turn sandbox.browser.enabled off");
  return {};
}

// SESSION is a whole session key, or what follows "agent:AGENT:" in one.
Result<std::string> session_key_of(const OpenClawCli& cli, const json& sandbox,
                                   const std::string& agent, const std::string& session) {
  const std::string prefix = fmt::format("agent:{}:", agent);
  if (session.starts_with("agent:") && !session.starts_with(prefix))
    return Error{EINVAL,
                 fmt::format("the session {} is not one of agent {}", printable(session), agent)};
  std::string rest =
      session.starts_with(prefix) ? session.substr(prefix.size()) : to_lower(session);

  const bool spares_main = sandbox.value("mode", "") == "non-main";
  if (!spares_main && sandbox.value("scope", "") != "session") return prefix + rest;
  const json settings = TRY(ask_openclaw(cli, {"config", "get", "session"}));
  const std::string main = to_lower(settings.value("mainKey", "main"));
  if (rest.empty() || rest == "main") rest = main;
  if (spares_main && rest == main)
    return Error{ENOTSUP,
                 fmt::format("with sandbox.mode non-main, the main session has no sandbox; "
                             "name another, as in openclaw://{}/SESSION",
                             agent)};
  return prefix + rest;
}

Result<std::string> agent_workspace_of(const OpenClawCli& cli, const std::string& agent) {
  for (const json& entry : TRY(ask_openclaw(cli, {"agents", "list"})))
    if (entry.at("id") == agent) return entry.at("workspace").get<std::string>();
  return Error{ENOENT, fmt::format("`openclaw agents list` does not show {}", agent)};
}

std::string scope_hash(const std::string& text) { return sha256_hex(text).substr(0, 32); }

std::string scope_key_of(const json& sandbox, const std::string& agent,
                         const std::string& session_key, const std::string& agent_workspace) {
  const std::string scope = sandbox.value("scope", "agent");
  if (scope == kSharedScope) return kSharedScope;
  return fmt::format("{}:workspace:{}", scope == "session" ? session_key : "agent:" + agent,
                     scope_hash(agent_workspace));
}

Result<fs::path> openclaw_state_folder() {
  if (const fs::path state = environment_variable("OPENCLAW_STATE_DIR"); !state.empty())
    return state;
  const std::string home = environment_variable("OPENCLAW_HOME");
  return fs::path(home.empty() ? TRY(home_folder()) : home) / ".openclaw";
}

// Unless its access is "rw", a scope has a folder of its own in place of the agent's workspace.
Result<std::string> private_workspace_of(const json& sandbox, const std::string& key) {
  const fs::path root =
      sandbox.value("workspaceRoot", (TRY(openclaw_state_folder()) / "sandboxes").string());
  return (key == kSharedScope ? root : root / ("workspace-" + scope_hash(key))).string();
}

// Where OpenClaw itself looks, so on an SSH host it adopts a workspace that we have seeded.
std::string workdir_of(const OpenClawScope& scope, const std::string& key) {
  if (scope.backend == "openshell") return scope.config.value("remoteWorkspaceDir", "/sandbox");
  const fs::path root =
      scope.sandbox.value("/ssh/workspaceRoot"_json_pointer, "/tmp/openclaw-sandboxes");
  const std::string folder =
      key == kSharedScope ? "shared-8198076c" : "workspace-" + scope_hash(key);
  return root / ("openclaw-ssh-" + folder) / "workspace";
}

Status read_plugin_config(const OpenClawCli& cli, OpenClawScope& scope) {
  scope.config = json::object();
  if (scope.backend == "ssh") return {};
  scope.config_key = fmt::format("plugins.entries.{}.config{}", scope.backend,
                                 scope.backend == "crabbox" ? ".sandbox" : "");
  scope.config = TRY(ask_openclaw(cli, {"config", "get", scope.config_key}));
  for (const auto& [key, value] : scope.config.items())
    if (value == kRedactedByOpenClaw)
      return Error{EINVAL, fmt::format("OpenClaw keeps {}.{} secret, so it cannot be used here",
                                       scope.config_key, printable(key))};
  return {};
}

// A failure to list is no proof that there is none, so it ends the search.
Status adopt_existing(const OpenClawCli& cli, const std::string& key, OpenClawScope& scope) {
  const json listing = TRY(ask_openclaw(cli, {"sandbox", "list"}));
  const json* newest = nullptr;
  for (const json& entry : listing.at("containers"))
    if (entry.value("backendId", "") == scope.backend && entry.at("sessionKey") == key &&
        (newest == nullptr || entry.at("lastUsedAtMs") > newest->at("lastUsedAtMs")))
      newest = &entry;
  if (newest == nullptr) return {};
  scope.made_by_openclaw = true;
  scope.name = newest->at("containerName");
  scope.workspace = newest->value("workspaceDir", scope.workspace);
  if (const std::string state = newest->value("runtimeState", "ready"); state != "ready")
    return Error{EBUSY, fmt::format("OpenClaw's sandbox {} is {}; wait for OpenClaw to finish, or "
                                    "run `openclaw sandbox recreate`",
                                    printable(scope.name), printable(state))};
  return {};
}

Result<OpenClawScope> find_scope(const OpenClawCli& cli, const std::string& rest) {
  const size_t slash = std::min(rest.find('/'), rest.size());
  const std::string agent = to_lower(rest.substr(0, slash));
  const std::string session = rest.substr(std::min(slash + 1, rest.size()));
  if (agent.empty()) return Error{EINVAL, "name an agent, as in openclaw://main"};

  OpenClawScope scope;
  scope.sandbox = TRY(sandbox_config_of(cli, agent));
  TRY(refuse_unsupported(scope.sandbox));
  scope.backend = scope.sandbox.at("backend");
  const std::string session_key = TRY(session_key_of(cli, scope.sandbox, agent, session));
  TRY(read_plugin_config(cli, scope));
  scope.agent_workspace = TRY(agent_workspace_of(cli, agent));

  const std::string key = scope_key_of(scope.sandbox, agent, session_key, scope.agent_workspace);
  const std::string access = scope.sandbox.value("workspaceAccess", "none");
  scope.read_only = access == "ro";
  scope.workspace =
      access == "rw" ? scope.agent_workspace : TRY(private_workspace_of(scope.sandbox, key));
  scope.workdir = workdir_of(scope, key);
  // Not OpenClaw's name for it: its mirror would take the sandbox over, and empty it.
  scope.name = "ocs-" + scope_hash(key).substr(0, 15);
  TRY(adopt_existing(cli, key, scope));
  return scope;
}

// The name under which the registry would have it.
Result<std::string> source_of(Settings settings, const OpenClawScope& scope) {
  TRY(apply_scope(settings, scope));
  TRY(resolve_settings(settings, ""));
  return settings.source();
}

// A shared sandbox keeps the workspace of the first agent that used it.
Status keep_first_workspace(const std::string& source, OpenClawScope& scope) {
  const std::optional<SandboxRecord> record = TRY(TRY(Registry::open()).find(source));
  if (!record) return {};
  const Settings first = TRY(recorded_settings(*record));
  if (first.workspace->empty()) return {};
  scope.workspace = *first.workspace;
  scope.agent_workspace = *first.agent_workspace;
  return {};
}

// OpenClaw has adopted a folder that we seeded. From now on it is not ours to remove.
Status hand_over(const std::string& source) {
  const SandboxLock lock = TRY(SandboxLock::take(source));
  Registry registry = TRY(Registry::open());
  std::optional<SandboxRecord> record = TRY(registry.find(source));
  if (!record || !std::exchange(record->owned, false)) return {};
  return registry.store(*record);
}

Status apply_agent_source(Settings& settings, const std::string& rest, const OpenClawCli& cli) {
  OpenClawScope scope = TRY(find_scope(cli, rest));
  if (scope.made_by_openclaw) {
    if (scope.backend == "ssh") TRY(hand_over(TRY(source_of(settings, scope))));
  } else {
    if (scope.sandbox.value("scope", "") == kSharedScope)
      TRY(keep_first_workspace(TRY(source_of(settings, scope)), scope));
    if (!fs::exists(scope.workspace)) TRY(make_private_folder(scope.workspace));
  }
  return apply_scope(settings, scope);
}

}  // namespace

Result<ProgramResult> run_openclaw(const std::vector<std::string>& arguments) {
  if (!find_program("openclaw"))
    return Error{ENOENT, "openclaw:// needs the program `openclaw`, which is not in PATH"};
  Program program{.argv = {"openclaw"}};
  program.argv.insert(program.argv.end(), arguments.begin(), arguments.end());
  // `sandbox list` asks each sandbox in turn whether it runs.
  return run_program(program, {.timeout = 10min, .keep = 16 << 20});
}

Status apply_openclaw_source(Settings& settings, const std::string& rest, const OpenClawCli& cli) {
  try {
    if (rest.starts_with('/')) return apply_scope(settings, TRY(read_scope_file(rest)));
    return apply_agent_source(settings, rest, cli);
  } catch (const std::exception& failure) {
    return Error{EPROTO, fmt::format("cannot make sense of OpenClaw's settings for {}: {}",
                                     printable(rest), printable(failure.what()))};
  }
}

}  // namespace hermitfs
