#include "sandbox/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <regex>
#include <sstream>

#include "backends/source.h"
#include "base/digest.h"
#include "base/text.h"

namespace hermitfs {
namespace {

namespace fs = std::filesystem;

// Longer than any name or duration, and short enough for std::regex, which recurses.
constexpr size_t kLongestWord = 255;

bool word_matches(const std::string& text, const char* pattern) {
  return text.size() <= kLongestWord && std::regex_match(text, std::regex(pattern));
}

Error bad_setting(const Settings::Text& setting, std::string_view complaint) {
  return {EINVAL, fmt::format("{}: '{}' {}", setting.given() ? setting.origin : "SOURCE",
                              printable(*setting), complaint)};
}

std::string normal_path(const std::string& path) {
  std::string normal = fs::path(path).lexically_normal();
  if (normal.size() > 1 && normal.ends_with('/')) normal.pop_back();
  return normal.empty() ? "." : normal;
}

// The daemon leaves the current folder, and `prune` runs from anywhere.
void make_absolute(std::string& path) {
  std::error_code ignored;
  if (!path.empty()) path = normal_path(fs::absolute(path, ignored));
}

void anchor_program(std::string& program) {
  if (program.find('/') != std::string::npos) make_absolute(program);
}

// Whether it exists is for those who read it to say: `recreate` must work after it is gone.
void make_canonical(std::string& path) {
  if (path.empty()) return;
  std::error_code failure;
  const fs::path real = fs::canonical(path, failure);
  if (failure)
    make_absolute(path);
  else
    path = real;
}

std::string current_folder_or_root() {
  std::string folder = ".";
  make_canonical(folder);
  return folder.empty() ? "/" : folder;
}

Status settle_below(Settings::Text& folder, const std::vector<std::string>& tops) {
  const std::string normal = normal_path(*folder);
  for (const std::string& top : tops) {
    if (!folder_contains(top, normal)) continue;
    folder.value = normal;
    return {};
  }
  return bad_setting(
      folder, printable(fmt::format("must be an absolute path under {}", fmt::join(tops, " or "))));
}

// Relative to the home folder unless it is absolute.
void settle_anywhere(Settings::Text& folder) {
  if ((*folder + "/").starts_with("~/")) folder.value[0] = '.';
  folder.value = normal_path(*folder);
  if ((*folder + "/").starts_with("~/")) folder.value.insert(0, "./");  // a folder named ~
}

bool is_name_character(unsigned char c) {
  return (c < 0x80 && std::isalnum(c) != 0) || c == '.' || c == '_' || c == '-';
}

Status check_plain_name(const Settings::Text& name) {
  if (!name->empty() && name->size() <= 100 && std::ranges::all_of(*name, is_name_character) &&
      name->find_first_of(".-") != 0)
    return {};
  return bad_setting(name,
                     "is not a sandbox's name: use 1 to 100 letters, digits, '.', '_' and '-', "
                     "and start with neither '.' nor '-'");
}

std::string name_after(const std::string& folder) {
  std::string stem = fs::path(folder).filename().string().substr(0, 40);
  std::ranges::replace_if(stem, std::not_fn(is_name_character), '_');
  stem.erase(0, stem.find_first_not_of(".-"));
  return fmt::format("{}-{}", stem.empty() ? "sandbox" : stem,
                     Digest::of(folder).hex().substr(0, 8));
}

Status settle_local(Settings& settings) {
  if (!settings.name.given())
    settings.name.value =
        name_after(settings.workspace->empty() ? current_folder_or_root() : *settings.workspace);
  if (settings.remote_dir->empty()) settings.remote_dir.value = "/sandbox";
  TRY(check_plain_name(settings.name));
  return settle_below(settings.remote_dir, {"/sandbox"});
}

// ssh puts the user and the host into a ProxyCommand's shell line unquoted.
Status check_ssh_target(const Settings::Text& target) {
  const std::string host = target->substr(target->rfind('@') + 1);
  const std::string user = target->substr(0, target->size() - host.size());
  const auto harmless = [](unsigned char c) {
    return is_name_character(c) || c >= 0x80 || c == '@' || c == ':' || c == '%' || c == '+' ||
           c == '=' || c == '\\';
  };
  if (!host.empty() && !host.starts_with('-') && target->find_first_of("-@") != 0 &&
      user.find(':') == std::string::npos && !target->ends_with('\\') &&
      std::ranges::all_of(*target, harmless))
    return {};
  return bad_setting(target,
                     "is not [user@]host: neither may be empty, start with '-', or hold spaces or "
                     "shell syntax");
}

Status settle_ssh(Settings& settings) {
  Settings::Ssh& ssh = settings.ssh;
  TRY(check_ssh_target(ssh.target));
  if (ssh.port.given()) {
    const std::string_view digits = *ssh.port;
    uint16_t port = 0;
    if (std::from_chars(digits.begin(), digits.end(), port).ptr != digits.end() || port == 0)
      return bad_setting(ssh.port, "is not a port from 1 to 65535");
    ssh.port.value = std::to_string(port);
  }
  if (*ssh.config != "none") make_absolute(ssh.config.value);
  anchor_program(ssh.command.value);
  settle_anywhere(settings.remote_dir);
  return {};
}

// The CLI reads these itself. Recording them keeps `prune` on the same gateway in another shell.
void suggest_variable(Settings::Text& setting, const char* variable) {
  if (const char* value = std::getenv(variable); value != nullptr && *value != '\0')
    setting.suggest(value, fmt::format("${}", variable));
}

Status check_openshell_name(const Settings::Text& name) {
  if (name->size() <= 19 && word_matches(*name, "[a-z0-9]+(-[a-z0-9]+)*")) return {};
  return bad_setting(name,
                     "is not a name that OpenShell takes: use 1 to 19 of a-z, 0-9 and single "
                     "hyphens between them");
}

void settle_providers(Settings& settings) {
  Settings::List& providers = settings.openshell.providers;
  if (Settings::Text one = std::exchange(settings.crabbox.provider, {}); one.given()) {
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
Status settle_openshell_folder(Settings::Text& folder) {
  if (!folder->starts_with('/') || normal_path(*folder) == "/")
    return bad_setting(folder,
                       "must be an absolute path under /sandbox, /agent or the image's WORKDIR");
  folder.value = normal_path(*folder);
  return {};
}

Status refuse_mirrored_agent_folder(const Settings& settings, const std::string& own_workspace) {
  const std::string& root =
      *settings.remote_dir == kOwnWorkspace ? own_workspace : *settings.remote_dir;
  if (*settings.mode == Mode::kRemote || settings.agent_workspace->empty() ||
      !folder_contains(root, *settings.openshell.agent_dir))
    return {};
  return bad_setting(
      settings.openshell.agent_dir,
      "lies in the workspace, so it would be mirrored back; give a --remote-dir beside it");
}

Status settle_openshell(Settings& settings) {
  Settings::OpenShell& openshell = settings.openshell;
  suggest_variable(openshell.gateway, "OPENSHELL_GATEWAY");
  suggest_variable(openshell.gateway_endpoint, "OPENSHELL_GATEWAY_ENDPOINT");
  suggest_variable(openshell.workspace, "OPENSHELL_WORKSPACE");
  TRY(check_openshell_name(settings.name));
  if (openshell.workspace.given()) TRY(check_openshell_name(openshell.workspace));
  if (*openshell.timeout < 1s)
    return Error{EINVAL, openshell.timeout.origin + ": the timeout must be at least 1s"};
  anchor_program(openshell.command.value);
  make_absolute(openshell.policy.value);
  if (openshell.from->starts_with('.')) make_absolute(openshell.from.value);
  settle_providers(settings);

  if (!settings.mode.given() && !settings.workspace->empty() && !*settings.attach_only)
    settings.mode.value = Mode::kMirror;
  if (settings.remote_dir->empty())
    settings.remote_dir.value = kOwnWorkspace;
  else
    TRY(settle_openshell_folder(settings.remote_dir));
  TRY(settle_openshell_folder(openshell.agent_dir));
  return refuse_mirrored_agent_folder(settings, "/sandbox");
}

Status settle_crabbox(Settings& settings) {
  Settings::Crabbox& crabbox = settings.crabbox;
  TRY(check_plain_name(settings.name));
  if (*settings.attach_only && !word_matches(*settings.name, "cbx_[a-f0-9]{12}"))
    return bad_setting(settings.name, "is not a lease's id, which --attach-only needs");
  for (const Settings::Text* span : {&crabbox.ttl, &crabbox.idle_timeout})
    if (span->given() && !word_matches(**span, "0*[1-9][0-9]*(ms|s|m|h)"))
      return bad_setting(*span, "is not a number above 0 followed by ms, s, m or h");
  anchor_program(crabbox.binary.value);
  if (!crabbox.repository.given())
    crabbox.repository.value =
        settings.workspace->empty() ? current_folder_or_root() : *settings.workspace;
  make_canonical(crabbox.repository.value);
  if (settings.remote_dir->empty()) settings.remote_dir.value = "hermitfs/workspace";
  settle_anywhere(settings.remote_dir);
  return {};
}

Status settle_backend(Settings& settings) {
  switch (*settings.backend) {
    case BackendKind::kSsh:
      return settle_ssh(settings);
    case BackendKind::kOpenShell:
      return settle_openshell(settings);
    case BackendKind::kCrabbox:
      return settle_crabbox(settings);
    default:
      return settle_local(settings);
  }
}

// A flag that would do nothing is a mistake. A configuration file may well describe other backends.
Status refuse_foreign_flags(const Settings& settings) {
  const auto refusal = [&](const std::string& origin) {
    return Error{EINVAL, fmt::format("{} does not apply to the {} backend", origin,
                                     name_of(*settings.backend))};
  };
  for (const BackendOption& option : backend_options())
    if (const std::string origin = option.read(settings).origin;
        origin.starts_with('-') && !option.suits(*settings.backend))
      return refusal(origin);
  if (settings.ssh.port.origin.starts_with('-') && *settings.backend != BackendKind::kSsh)
    return refusal(settings.ssh.port.origin);
  return {};
}

}  // namespace

std::string_view name_of(BackendKind backend) {
  constexpr std::array kNames{"local", "ssh", "openshell", "crabbox"};
  return kNames.at(static_cast<size_t>(backend));
}

std::string_view name_of(Mode mode) { return mode == Mode::kMirror ? "mirror" : "remote"; }

Status check_openshell_folders(const Settings& settings, const std::string& own_workspace) {
  std::vector<std::string> tops{"/sandbox", "/agent"};
  if (own_workspace != "/" && std::ranges::count(tops, own_workspace) == 0)
    tops.insert(tops.begin(), own_workspace);
  for (Settings::Text folder : {settings.remote_dir, settings.openshell.agent_dir})
    if (folder.given()) TRY(settle_below(folder, tops));
  if (*settings.remote_dir == kOwnWorkspace && own_workspace == "/")
    return Error{EINVAL, "the sandbox has no workspace of its own; give --remote-dir /sandbox"};
  return refuse_mirrored_agent_folder(settings, own_workspace);
}

Status resolve_settings(Settings& settings, const std::string& source) {
  if (!source.empty()) TRY(apply_source(settings, source));
  TRY(refuse_foreign_flags(settings));
  make_canonical(settings.workspace.value);
  make_canonical(settings.agent_workspace.value);
  if (*settings.agent_workspace == *settings.workspace) settings.agent_workspace = {};
  TRY(settle_backend(settings));

  if (*settings.mode == Mode::kRemote) return {};
  if (*settings.attach_only)
    return Error{EINVAL, "a sandbox that someone else made can be mounted in remote mode only"};
  if (settings.workspace->empty())
    return Error{EINVAL, "mirror mode needs the folder to mirror: give --workspace DIR"};
  return {};
}

}  // namespace hermitfs
