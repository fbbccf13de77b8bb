// A folder on any Linux host, through the user's own ssh.

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>

#include "backends/setting_checks.h"
#include "backends/shell_backend.h"
#include "backends/ssh_command.h"
#include "base/text.h"
#include "transport/cli_output.h"
#include "transport/shell_handshake.h"
#include "wire/login_gate.h"

namespace hermitfs {
namespace {

// Settings::name is [user@]host.
struct SshSettings {
  Settings::Text port;
  Settings::Text command{"ssh"};  // perhaps with arguments
  Settings::Text config;          // for -F
  Settings::List options;         // KEY=VALUE, each for -o
  Settings::List environment;     // names of variables that ssh may see, besides the harmless ones
};

// Neither the user's configuration nor a flag can change these.
constexpr std::array kForcedSshOptions{
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "Tunnel=no",
    "GSSAPIDelegateCredentials=no",
    "ControlMaster=no",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "SessionType=default",
    "StdinNull=no",
    "ForkAfterAuthentication=no",
    "EscapeChar=none",
};

constexpr auto kSshConnectTimeout = 15s;
constexpr const char* kShellWithoutSshAgent = "exec env -u SSH_AUTH_SOCK /bin/sh";

// No option can take back a SendEnv of the user's configuration, so ssh gets only variables that
// it, an askpass or a ProxyCommand needs, and that hold no secret.
bool is_harmless_variable(std::string_view name) {
  static const std::set<std::string_view> kNames{"PATH",
                                                 "HOME",
                                                 "USER",
                                                 "LOGNAME",
                                                 "SHELL",
                                                 "LANG",
                                                 "TERM",
                                                 "TMPDIR",
                                                 "DISPLAY",
                                                 "WAYLAND_DISPLAY",
                                                 "XAUTHORITY",
                                                 "DBUS_SESSION_BUS_ADDRESS",
                                                 "XDG_RUNTIME_DIR",
                                                 "XDG_CONFIG_HOME",
                                                 "LC_ALL",
                                                 "LC_CTYPE",
                                                 "LC_MESSAGES",
                                                 "SSH_AUTH_SOCK",
                                                 "SSH_ASKPASS",
                                                 "SSH_ASKPASS_REQUIRE",
                                                 "SSH_SK_PROVIDER",
                                                 "KRB5CCNAME",
                                                 "KRB5_CONFIG",
                                                 "AWS_PROFILE",
                                                 "AWS_REGION",
                                                 "CLOUDSDK_CONFIG",
                                                 "KUBECONFIG"};
  return kNames.contains(name);
}

Environment ssh_environment(const std::vector<std::string>& allowed, bool may_prompt) {
  Environment environment = current_environment();
  std::erase_if(environment, [&](const std::string& entry) {
    const std::string name = entry.substr(0, entry.find('='));
    if (name == "SSH_ASKPASS_REQUIRE" && !may_prompt) return true;
    return !is_harmless_variable(name) && std::ranges::count(allowed, name) == 0;
  });
  // BatchMode does not reach the ssh that serves a jump host.
  if (!may_prompt) environment.emplace_back("SSH_ASKPASS_REQUIRE=never");
  return environment;
}

class SshBackend final : public ShellBackend {
 public:
  using ShellBackend::ShellBackend;

  Result<std::string> check() override {
    std::vector<std::string> argv = TRY(ssh_command_words(ssh().command));
    argv.emplace_back("-V");
    const ProgramResult answer = TRY(run_program({std::move(argv)}, {.timeout = 10s}));
    return one_line(answer.err + answer.out);
  }

  Result<std::string> version() override { return check(); }

 private:
  const SshSettings& ssh() const { return settings().section<SshSettings>(); }

  // Whether --ssh-command or an option has this, which is in lower case.
  bool asks_for(std::string_view text) const {
    const std::string all = fmt::format("{} {}", *ssh().command, fmt::join(*ssh().options, " "));
    return to_lower(all).find(text) != std::string::npos;
  }

  Result<Program> shell_program(bool may_prompt) const override {
    Program program{.argv = TRY(ssh_command_words(ssh().command)),
                    .environment = ssh_environment(*ssh().environment, may_prompt),
                    .folder = "/",
                    .may_prompt = may_prompt && UniqueFd(::open("/dev/tty", O_RDWR | O_CLOEXEC))};
    std::vector<std::string> forced(kForcedSshOptions.begin(), kForcedSshOptions.end());
    if (!may_prompt) forced.emplace_back("BatchMode=yes");
    force_ssh_options(program.argv, forced);
    program.argv.emplace_back("-T");
    add_flag(program.argv, "-F", *ssh().config);
    add_flag(program.argv, "-p", *ssh().port);
    for (const std::string& option : *ssh().options) add_flag(program.argv, "-o", option);
    add_flag(program.argv, "-o", fmt::format("ConnectTimeout={}", kSshConnectTimeout / 1s));
    // A shared connection keeps whatever its master forwards, so one that only the configuration
    // file names is not used. If its master forwards ssh-agent, sshd tells later sessions too.
    add_flag(program.argv, "-o", "ControlPath=none");
    const bool shared = asks_for("controlpath") || ssh().command->find(" -S") != std::string::npos;
    program.argv.insert(program.argv.end(),
                        {"--", *settings().name, shared ? kShellWithoutSshAgent : kRemoteShell});
    return program;
  }

  // ssh leaves its input unread until the login is done.
  Clock::duration shell_start_limit() const override {
    const std::string_view key = "connecttimeout=";
    for (const std::string& option : *ssh().options)
      if (to_lower(option).starts_with(key))
        if (const auto seconds = parse_number(option.substr(key.size())))
          return std::chrono::seconds(std::min<uint64_t>(*seconds, 3600));
    return kSshConnectTimeout;
  }

  Error explain_exit(const std::string& output) const override {
    const std::string target = printable(*settings().name);
    const auto says = [&](const char* fragment) {
      return output.find(fragment) != std::string::npos;
    };
    if (says("IDENTIFICATION HAS CHANGED") || says("has changed and you have requested"))
      return {EACCES, fmt::format("the host key of {} has changed, so ssh refuses it. Find out why "
                                  "before you replace the key in known_hosts",
                                  target)};
    if (says("Host key verification failed"))
      return {EACCES, fmt::format("the host key of {0} is unknown. Run `ssh {0}` once, check the "
                                  "key and accept it (ssh: {1})",
                                  target, output)};
    if (says("Permission denied (") || says("Too many authentication failures"))
      return {asks_for("batchmode=yes") ? kUnattendedLoginRefused : kLoginRefused,
              fmt::format("{} refused the login; check the user and the key (ssh: {})", target,
                          output)};
    return {EHOSTUNREACH,
            fmt::format("cannot connect to {0} ({1}); check that `ssh {0} true` works", target,
                        output)};
  }
};

// The first colon outside the brackets of an IPv6 address.
size_t colon_after_host(std::string_view text) {
  const size_t first = text.find_first_of("[:");
  if (first == std::string_view::npos || text[first] == ':') return first;
  return text.find(':', text.find(']', first));
}

Status apply_host_and_path(Settings& settings, std::string target, const std::string& path) {
  std::erase_if(target, [](char c) { return c == '[' || c == ']'; });
  settings.name.set(std::move(target), "SOURCE");
  if (path.empty()) return {};
  if (settings.remote_dir.given() && *settings.remote_dir != path)
    return Error{EINVAL, "SOURCE names a folder already; leave out " + settings.remote_dir.origin};
  settings.remote_dir.set(path, "SOURCE");
  return {};
}

// [user@]host[:port][/path], where /~/path is below the home folder.
Status apply_ssh_url(Settings& settings, const std::string& rest) {
  const size_t slash = std::min(rest.find('/'), rest.size());
  const std::string authority = rest.substr(0, slash);
  const size_t colon = colon_after_host(authority);
  if (colon != std::string::npos)
    settings.section<SshSettings>().port.set(authority.substr(colon + 1), "SOURCE");
  const std::string path = rest.substr(slash);
  const bool below_home = (path + "/").starts_with("/~/");
  return apply_host_and_path(settings, authority.substr(0, colon), path.substr(below_home ? 1 : 0));
}

Result<bool> parse_ssh_source(Settings& settings, const std::string& source) {
  if (const std::string_view scheme = "ssh://"; source.starts_with(scheme)) {
    TRY(apply_ssh_url(settings, source.substr(scheme.size())));
    return true;
  }
  const size_t colon = colon_after_host(source);
  if (colon == std::string::npos || source.find('/') < colon ||
      source.compare(colon, 3, "://") == 0)
    return false;
  TRY(apply_host_and_path(settings, source.substr(0, colon), source.substr(colon + 1)));
  return true;
}

std::string format_ssh_source(const Settings& settings) {
  const std::string& port = *settings.section<SshSettings>().port;
  const std::string& path = *settings.remote_dir;
  std::string target = *settings.name;
  if (target.find(':') != std::string::npos) target.insert(target.rfind('@') + 1, "[") += "]";
  if (port.empty()) return fmt::format("{}:{}", target, path);
  return fmt::format("ssh://{}:{}{}{}", target, port, path.starts_with('/') ? "" : "/~/", path);
}

// The keywords of ssh_config(5) that say how to reach a host and log in. The ones that forward
// something are absent on purpose.
bool is_ssh_keyword(std::string_view keyword) {
  static const std::set<std::string_view> kKeywords{"addressfamily",
                                                    "batchmode",
                                                    "bindaddress",
                                                    "bindinterface",
                                                    "certificatefile",
                                                    "checkhostip",
                                                    "ciphers",
                                                    "compression",
                                                    "connectionattempts",
                                                    "connecttimeout",
                                                    "controlpath",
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
                                                    "verifyhostkeydns"};
  return kKeywords.contains(keyword);
}

// ssh runs in another folder, and splits an unquoted value at its spaces.
std::string ssh_file_value(std::string path) {
  if (path.empty() || path == "none" || path.starts_with('"')) return path;
  std::error_code ignored;
  if (path.find_first_of("~%$") != 0) path = std::filesystem::absolute(path, ignored);
  return path.find(' ') == std::string::npos ? path : fmt::format("\"{}\"", path);
}

// As sshfs takes them: port=N, IdentityFile=PATH, ssh_command=COMMAND, ...
Result<bool> apply_ssh_option(Settings& settings, const std::string& option) {
  const size_t equals = option.find('=');
  if (equals == std::string::npos) return false;
  const std::string key = option.substr(0, equals);
  const std::string keyword = to_lower(key);
  std::string value = option.substr(equals + 1);
  const std::string origin = "-o " + printable(key);

  SshSettings& ssh = settings.section<SshSettings>();
  if (keyword == "port") {
    ssh.port.set(value, origin);
  } else if (keyword == "ssh_command") {
    ssh.command.set(value, origin);
  } else if (is_ssh_keyword(keyword)) {
    if (keyword.ends_with("file")) value = ssh_file_value(value);
    ssh.options.value.push_back(key + "=" + value);
    ssh.options.origin = "-o";
  } else {
    return false;
  }
  if (value.empty()) return Error{EINVAL, origin + " needs a value"};
  return true;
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
  return invalid_setting(
      target,
      "is not [user@]host: neither may be empty, start with '-', or hold spaces or "
      "shell syntax");
}

Status resolve_ssh(Settings& settings) {
  SshSettings& ssh = settings.section<SshSettings>();
  TRY(check_ssh_target(settings.name));
  if (ssh.port.given()) {
    const uint64_t port = parse_number(*ssh.port).value_or(0);
    if (port == 0 || port > UINT16_MAX)
      return invalid_setting(ssh.port, "is not a port from 1 to 65535");
    ssh.port.value = std::to_string(port);
  }
  if (*ssh.config != "none") make_absolute(ssh.config.value);
  TRY(resolve_ssh_command(ssh.command));
  for (std::string& option : ssh.options.value)
    if (const std::string_view key = "controlpath="; to_lower(option).starts_with(key))
      option = option.substr(0, key.size()) + ssh_file_value(option.substr(key.size()));
  normalize_remote_path(settings.remote_dir.value);
  return {};
}

}  // namespace

BackendDescriptor describe_ssh() {
  using enum Option::Persistence;
  return {
      .scheme = "ssh",
      .source_syntax = "[user@]host:path, ssh://[user@]host[:port]/path",
      .traits = {.owns = BackendTraits::Owns::kFolder, .names_host = true, .may_prompt = true},
      .options = {{"ssh-config", "FILE", &SshSettings::config, kConnection,
                   "The configuration file for ssh", 'F'},
                  {"ssh-option", "KEY=VALUE", &SshSettings::options, kConnection,
                   "An option for ssh, such as ControlPath=SOCKET for a shared connection"},
                  {"ssh-command", "PROGRAM", &SshSettings::command, kConnection,
                   "What to run in place of ssh, with arguments if need be: 'ssh -J gate'"},
                  {"ssh-env", "NAME", &SshSettings::environment, kConnection,
                   "One more environment variable that ssh and its ProxyCommand may see"},
                  {"port", "PORT", &SshSettings::port, kAlias, "The SSH host's port", 'p'}},
      .resolve = resolve_ssh,
      .create = make_backend<SshBackend>,
      .parse_source = parse_ssh_source,
      .format_source = format_ssh_source,
      .apply_mount_option = apply_ssh_option,
  };
}

}  // namespace hermitfs
