// The table of backend options.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/text.h"
#include "sandbox/settings.h"

namespace hermitfs {
namespace {

using Texts = std::vector<std::string>;

// Each type of setting, from a flag's text and back.

Status take_text(std::string& value, const std::string& text) {
  if (text.empty()) return Error{EINVAL, "it needs a value"};
  value = text;
  return {};
}
Texts texts_of(const std::string& value) { return value.empty() ? Texts{} : Texts{value}; }

Status take_text(Texts& values, const std::string& text) {
  return take_text(values.emplace_back(), text);
}
Texts texts_of(const Texts& values) { return values; }

Status take_text(bool& value, const std::string& text) {
  if (text != "true" && text != "false") return Error{EINVAL, "it is either true or false"};
  value = text == "true";
  return {};
}
Texts texts_of(bool value) { return {value ? "true" : "false"}; }

Status take_text(Mode& value, const std::string& text) {
  if (text != "remote" && text != "mirror") return Error{EINVAL, "it is either remote or mirror"};
  value = text == "mirror" ? Mode::kMirror : Mode::kRemote;
  return {};
}
Texts texts_of(Mode value) { return {std::string(name_of(value))}; }

// A bare number counts seconds.
Status take_text(std::chrono::milliseconds& value, const std::string& text) {
  const bool bare = !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
  value = TRY(parse_duration(bare ? text + "s" : text));
  return {};
}
Texts texts_of(std::chrono::milliseconds value) { return {format_duration(value)}; }

// `member` leads from a Settings, const or not, to one Setting.
template <class Member>
BackendOption option_row(std::string name, std::string placeholder, Member member,
                         std::vector<BackendKind> backends, BackendOption::Life life,
                         std::string help) {
  using Value = decltype(member(std::declval<Settings&>()).value);
  using enum BackendOption::Kind;
  return {
      .name = std::move(name),
      .kind = std::is_same_v<Value, bool>    ? kSwitch
              : std::is_same_v<Value, Texts> ? kList
                                             : kValue,
      .placeholder = std::move(placeholder),
      .help = std::move(help),
      .backends = std::move(backends),
      .life = life,
      .apply = [member](Settings& settings, const std::string& text,
                        const std::string& origin) -> Status {
        auto& setting = member(settings);
        if (Status taken = take_text(setting.value, text); !taken)
          return taken.error().within(origin);
        setting.origin = origin;
        return {};
      },
      .read =
          [member](const Settings& settings) {
            return Settings::List{texts_of(*member(settings)), member(settings).origin};
          },
      .copy = [member](const Settings& from, Settings& to) { member(to) = member(from); },
  };
}

// NOLINTBEGIN(bugprone-macro-parentheses): `path` names a member
#define MEMBER(path) \
  [](auto& settings) -> auto& { return settings.path; }
// NOLINTEND(bugprone-macro-parentheses)

std::vector<BackendOption> make_option_table() {
  using enum BackendKind;
  using enum BackendOption::Life;
  // clang-format off
  return {
    option_row("workspace", "DIR", MEMBER(workspace), {}, kMount,
               "The host folder to seed the sandbox from, or to mirror"),
    option_row("mode", "remote|mirror", MEMBER(mode), {}, kMount,
               "Which side holds the truth: the sandbox (remote) or the host (mirror)"),
    option_row("remote-dir", "PATH", MEMBER(remote_dir), {}, kDefining,
               "The workspace's folder in the sandbox"),
    option_row("agent-workspace", "DIR", MEMBER(agent_workspace), {}, kMount,
               "A second host folder, copied once beside the workspace and never back"),
    option_row("read-only", "", MEMBER(read_only), {}, kMount,
               "Refuse every change through the mount"),
    option_row("attach-only", "", MEMBER(attach_only), {kSsh, kOpenShell, kCrabbox}, kMount,
               "Use a sandbox that someone else made: never create, seed or remove it"),
    option_row("prune-idle", "DURATION", MEMBER(prune_idle), {}, kLasting,
               "Let prune remove it after this long unused (24h; 0 for never)"),
    option_row("prune-age", "DURATION", MEMBER(prune_age), {}, kLasting,
               "Let prune remove it this long after it was made (7d; 0 for never)"),

    option_row("net", "", MEMBER(local.net), {kLocal}, kMount,
               "Give the sandbox the host's network"),

    option_row("ssh-config", "FILE", MEMBER(ssh.config), {kSsh}, kMount,
               "The configuration file for ssh"),
    option_row("ssh-option", "KEY=VALUE", MEMBER(ssh.options), {kSsh}, kMount,
               "An option for ssh, as in its configuration file"),
    option_row("ssh-command", "PROGRAM", MEMBER(ssh.command), {kSsh}, kMount,
               "The program to run in place of ssh"),
    option_row("ssh-env", "NAME", MEMBER(ssh.environment), {kSsh}, kMount,
               "One more environment variable that ssh and its ProxyCommand may see"),

    option_row("command", "PROGRAM", MEMBER(openshell.command), {kOpenShell}, kLasting,
               "The OpenShell CLI (openshell)"),
    option_row("from", "IMAGE", MEMBER(openshell.from), {kOpenShell}, kDefining,
               "What a new sandbox is made from (the gateway's default image)"),
    option_row("gateway", "NAME", MEMBER(openshell.gateway), {kOpenShell}, kDefining,
               "The OpenShell gateway"),
    option_row("gateway-endpoint", "URL", MEMBER(openshell.gateway_endpoint), {kOpenShell},
               kLasting, "The gateway's address"),
    option_row("openshell-workspace", "NAME", MEMBER(openshell.workspace), {kOpenShell}, kDefining,
               "OpenShell's own workspace, which holds the sandbox"),
    option_row("policy", "FILE", MEMBER(openshell.policy), {kOpenShell}, kDefining,
               "The policy file for a new sandbox"),
    option_row("providers", "NAME[,NAME]", MEMBER(openshell.providers), {kOpenShell}, kCreation,
               "OpenShell providers to attach to a new sandbox"),
    option_row("gpu", "", MEMBER(openshell.gpu), {kOpenShell}, kCreation,
               "Ask for a GPU"),
    option_row("auto-providers", "", MEMBER(openshell.auto_providers), {kOpenShell}, kCreation,
               "Let OpenShell create missing providers (on)"),
    option_row("remote-agent-dir", "PATH", MEMBER(openshell.agent_dir), {kOpenShell}, kLasting,
               "The agent workspace's folder in the sandbox (/agent)"),
    option_row("timeout", "DURATION", MEMBER(openshell.timeout), {kOpenShell}, kLasting,
               "How long an OpenShell call may take (120s), except for creating and starting"),

    option_row("binary", "PROGRAM", MEMBER(crabbox.binary), {kCrabbox}, kLasting,
               "The Crabbox CLI (a sibling build, the one in PATH, or doctor --fix's)"),
    option_row("provider", "NAME", MEMBER(crabbox.provider), {kCrabbox, kOpenShell}, kDefining,
               "The Crabbox provider; for OpenShell, one of --providers"),
    option_row("class", "CLASS", MEMBER(crabbox.machine_class), {kCrabbox}, kCreation,
               "The class of machine"),
    option_row("ttl", "DURATION", MEMBER(crabbox.ttl), {kCrabbox}, kCreation,
               "When the machine is deleted, counted from its creation"),
    option_row("idle-timeout", "DURATION", MEMBER(crabbox.idle_timeout), {kCrabbox}, kCreation,
               "When an unused machine is stopped"),
    option_row("repository", "DIR", MEMBER(crabbox.repository), {kCrabbox}, kCreation,
               "The folder that claims the lease (the workspace, or else the current folder)"),
    option_row("linger", "DURATION", MEMBER(crabbox.linger), {kCrabbox}, kMount,
               "Close the channel after this long unused (30s; 0 for never)"),
    option_row("max-open", "DURATION", MEMBER(crabbox.max_open), {kCrabbox}, kMount,
               "Leave a gap in a busy channel this often (2m; 0 for never)"),
  };
  // clang-format on
}

#undef MEMBER

// Those of ssh_config(5) that say how to reach a host and log in. The ones that forward something
// are absent on purpose.
constexpr auto kSshKeywords = std::to_array<std::string_view>({
    "addressfamily",
    "batchmode",
    "bindaddress",
    "bindinterface",
    "certificatefile",
    "checkhostip",
    "ciphers",
    "compression",
    "connectionattempts",
    "connecttimeout",
    "globalknownhostsfile",
    "gssapiauthentication",
    "hostkeyalgorithms",
    "hostkeyalias",
    "hostname",
    "identitiesonly",
    "identityagent",
    "identityfile",
    "ipqos",
    "kbdinteractiveauthentication",
    "kexalgorithms",
    "loglevel",
    "macs",
    "numberofpasswordprompts",
    "passwordauthentication",
    "pkcs11provider",
    "preferredauthentications",
    "proxycommand",
    "proxyjump",
    "pubkeyacceptedalgorithms",
    "pubkeyauthentication",
    "rekeylimit",
    "serveralivecountmax",
    "serveraliveinterval",
    "stricthostkeychecking",
    "tcpkeepalive",
    "updatehostkeys",
    "userknownhostsfile",
    "verifyhostkeydns",
});

// ssh runs in another folder, and splits an unquoted value at its spaces.
std::string ssh_file_value(std::string path) {
  if (path.empty() || path == "none" || path.starts_with('"')) return path;
  std::error_code ignored;
  if (path.find_first_of("~%$") != 0) path = std::filesystem::absolute(path, ignored);
  return path.find(' ') == std::string::npos ? path : fmt::format("\"{}\"", path);
}

}  // namespace

bool BackendOption::suits(BackendKind backend) const {
  return backends.empty() || std::ranges::count(backends, backend) > 0;
}

std::span<const BackendOption> backend_options() {
  static const std::vector<BackendOption> kTable = make_option_table();
  return kTable;
}

Result<bool> apply_ssh_option(Settings& settings, const std::string& option) {
  const size_t equals = option.find('=');
  if (equals == std::string::npos) return false;
  const std::string key = option.substr(0, equals);
  const std::string keyword = to_lower(key);
  std::string value = option.substr(equals + 1);
  const std::string origin = "-o " + printable(key);

  if (keyword == "port") {
    settings.ssh.port.set(value, origin);
  } else if (keyword == "ssh_command") {
    settings.ssh.command.set(value, origin);
  } else if (std::ranges::count(kSshKeywords, keyword) > 0) {
    if (keyword.ends_with("file")) value = ssh_file_value(value);
    settings.ssh.options.value.push_back(key + "=" + value);
    settings.ssh.options.origin = "-o";
  } else {
    return false;
  }
  if (value.empty()) return Error{EINVAL, origin + " needs a value"};
  return true;
}

}  // namespace hermitfs
