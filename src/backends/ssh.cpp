// A folder on any Linux host, through the user's own ssh.

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "backends/backend.h"
#include "backends/folder_probe.h"
#include "base/text.h"
#include "transport/bootstrap.h"
#include "transport/cli_output.h"
#include "transport/process_channel.h"

namespace hermitfs {
namespace {

// ssh keeps the first value that it is given, so these come first. A shared connection would bring
// along whatever its master forwards.
constexpr std::array kForcedSshOptions{
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "Tunnel=no",
    "GSSAPIDelegateCredentials=no",
    "ControlMaster=no",
    "ControlPath=none",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "SessionType=default",
    "StdinNull=no",
    "ForkAfterAuthentication=no",
    "EscapeChar=none",
};

// No option can take back a SendEnv of the user's configuration, so ssh gets only variables that
// it, an askpass or a ProxyCommand needs, and that hold no secret.
bool is_harmless_variable(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>({"PATH",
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
                                                           "KUBECONFIG"});
  return std::ranges::count(kNames, name) > 0;
}

Environment ssh_environment(const std::vector<std::string>& allowed, bool may_ask) {
  Environment environment = current_environment();
  std::erase_if(environment, [&](const std::string& entry) {
    const std::string name = entry.substr(0, entry.find('='));
    if (name == "SSH_ASKPASS_REQUIRE" && !may_ask) return true;
    return !is_harmless_variable(name) && std::ranges::count(allowed, name) == 0;
  });
  // BatchMode does not reach the ssh that serves a jump host.
  if (!may_ask) environment.emplace_back("SSH_ASKPASS_REQUIRE=never");
  return environment;
}

Program ssh_program(const Settings::Ssh& ssh, bool may_ask) {
  Program program{.argv = {*ssh.command, "-T"},
                  .environment = ssh_environment(*ssh.environment, may_ask),
                  .folder = "/",
                  .may_prompt = may_ask && UniqueFd(::open("/dev/tty", O_RDWR | O_CLOEXEC))};
  for (const char* option : kForcedSshOptions) add_flag(program.argv, "-o", option);
  if (!may_ask) add_flag(program.argv, "-o", "BatchMode=yes");
  add_flag(program.argv, "-F", *ssh.config);
  add_flag(program.argv, "-p", *ssh.port);
  for (const std::string& option : *ssh.options) add_flag(program.argv, "-o", option);
  add_flag(program.argv, "-o", "ConnectTimeout=15");
  program.argv.insert(program.argv.end(), {"--", *ssh.target, kRemoteShell});
  return program;
}

Error explain_ssh_failure(const std::string& target, const Error& error) {
  if (error.code != kCarrierEnded) return error;
  const auto says = [&](const char* words) {
    return error.message.find(words) != std::string::npos;
  };
  if (says("IDENTIFICATION HAS CHANGED") || says("has changed and you have requested"))
    return {EACCES, fmt::format("the host key of {} has changed, so ssh refuses it. Find out why "
                                "before you replace the key in known_hosts",
                                target)};
  if (says("Host key verification failed"))
    return {EACCES, fmt::format("the host key of {0} is unknown. Run `ssh {0}` once, check the "
                                "key and accept it (ssh: {1})",
                                target, error.message)};
  if (says("Permission denied ("))
    return {EACCES, fmt::format("{} refused the login; check the user and the key (ssh: {})",
                                target, error.message)};
  return {EHOSTUNREACH, fmt::format("cannot connect to {0} ({1}); check that `ssh {0}` works",
                                    target, error.message)};
}

// Closed folders must be opened first, and neither command follows a link below the top.
std::string removal_script(const SandboxRecord& record) {
  std::string script = R"(remove() {
  [ -L "$1" ] || chmod -R u+rwX -- "$1" 2>/dev/null
  rm -rf -- "$1" || exit
}
)";
  for (const std::string& folder : {record.agent_folder, record.root_path})
    if (!folder.empty()) script += fmt::format("remove {}\n", shell_quote(folder));
  // OpenClaw takes a scope's folder for seeded as long as it exists, even if it is empty.
  if (const auto scope = std::filesystem::path(record.root_path).parent_path();
      scope.filename().native().starts_with("openclaw-"))
    script += fmt::format("rmdir -- {} 2>/dev/null || :\n", shell_quote(scope.native()));
  return script;
}

class SshBackend final : public Backend {
 public:
  explicit SshBackend(const Settings& settings) : Backend(settings) {}

  Result<std::string> check() override {
    const ProgramResult version =
        TRY(run_program({{*settings().ssh.command, "-V"}}, {.timeout = 10s}));
    return one_line(version.err + version.out);
  }

  // The host is there or not, and the seed makes the folder.
  Status provision(const Reservation& /*reservation*/, const Notify& /*notify*/) override {
    return {};
  }

  // Only the very folder that was recorded counts, not another at its path.
  Status look(const SandboxRecord& record) override {
    Link link(link_options(record, "look"));
    TRY(link.open());
    const std::optional<RootInfo> root = link.welcome().root;
    if (!record.was_served() ||
        (root && root->attr.id == record.root_id && root->path == record.root_path))
      return {};
    return Error{kMachineGone, printable(record.source) + " was deleted or replaced"};
  }

  Status remove(const Reservation& reservation) override {
    if (!reservation.record.was_served()) return {};
    const Status found = look(reservation.record);
    if (found.code() == kMachineGone) return {};
    TRY(found);
    SandboxRecord ours = reservation.record;
    // Another folder may have taken the agent folder's place, too.
    if (ours.agent_folder_id != FileId() &&
        TRY(FolderProbe(*this, ours, ours.agent_folder).look()) != ours.agent_folder_id)
      ours.agent_folder.clear();
    auto shell = TRY(open_process_channel(ssh_program(settings().ssh, true)));
    const auto removed = run_remote_script(*shell, removal_script(ours), {{}, 1h});
    if (!removed) return explain_ssh_failure(printable(*settings().ssh.target), removed.error());
    return {};
  }

 private:
  Result<std::unique_ptr<Channel>> dial(const SandboxRecord& /*record*/,
                                        const Attempt& attempt) override {
    const Program program = ssh_program(settings().ssh, attempt.first);
    auto shell = TRY(open_process_channel(program));
    const Deadline patience{attempt.stop, program.may_prompt ? 10min : 1min};
    if (const Status started = start_agent(*shell, *settings().remote_dir, patience); !started)
      return explain_ssh_failure(printable(*settings().ssh.target), started.error());
    return shell;
  }
};

}  // namespace

std::unique_ptr<Backend> make_ssh_backend(const Settings& settings) {
  return std::make_unique<SshBackend>(settings);
}

}  // namespace hermitfs
