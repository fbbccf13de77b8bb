#include <poll.h>
#include <spdlog/spdlog.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "background.h"
#include "base/interrupt.h"
#include "commands.h"
#include "console.h"
#include "daemon/daemon.h"
#include "daemon/log.h"
#include "daemon/relogin.h"
#include "restore_flag.h"
#include "settings_flags.h"

namespace hermitfs {
namespace {

// Writes `error` to the log file only, since run_command_line() prints it on stderr.
Error logged(const Error& error) {
  mute_console_log(true);
  spdlog::error("{}", error.message);
  return error;
}

bool looks_like_source(const std::string& word) {
  return word.find(':') < word.find('/') && !resolve_mountpoint(word);
}

// This process goes into the background even with -f, since it is not the mount's daemon.
Result<int> log_in_again(Relogin& relogin) {
  TRY(check_call(::chdir("/"), "/"));
  Background background = TRY(Background::enter());
  const SignalQueue signals = TRY(SignalQueue::open({SIGHUP, SIGINT, SIGTERM}));
  const InterruptScope scope([&] { return signals.pending(); });
  Console console;
  TRY(relogin.log_in(console));
  console.notice("logged in again; the mount goes on with the options that it had");
  if (const Status released = background.release(relogin.log_path()); !released)
    spdlog::warn("{}", released.error().message);
  std::array<pollfd, 2> events{{{relogin.returned_fd(), POLLIN, 0}, {signals.fd(), POLLIN, 0}}};
  TEMP_FAILURE_RETRY(::poll(events.data(), events.size(), -1));
  return 0;
}

Result<int> run_daemon(MountRequest request) {
  std::optional<Background> background;
  if (!request.foreground) background.emplace(TRY(Background::enter()));

  const SignalQueue signals = TRY(SignalQueue::open({SIGHUP, SIGINT, SIGTERM}));
  Console console;
  Daemon daemon(std::move(request), signals);
  const Status started = daemon.start(console);
  console.clear_bar();
  if (!started) return logged(started.error());
  if (background)
    if (const Status released = background->release(daemon.log_path()); !released)
      spdlog::warn("{}", released.error().message);

  const Result<int> outcome = daemon.serve();
  if (!outcome) spdlog::error("{}", outcome.error().message);
  const int status = outcome ? *outcome : kExitFailure;
  if (daemon.still_mounted()) std::_Exit(status);
  return status;
}

class MountCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.examples({
        {"mount me@box:/srv/work ~/work", "A folder of an SSH server"},
        {"mount local://dev ~/work --workspace ~/project",
         "A sandbox on this machine, with a copy of a project"},
        {"mount me@box:work ~/work --workspace ~/project --mode mirror",
         "Keep a project in sync with the sandbox, both ways"},
        {"mount local://try ~/try --restore local://dev",
         "A fork of a sandbox, with its unpulled work"},
        {"mount openshell://dev ~/work", "An OpenShell sandbox"},
        {"mount crabbox://dev ~/work --provider daytona --class small --ttl 4h", "A Crabbox lease"},
        {"mount command://dev ~/work --via 'docker exec -i dev' --remote-dir /app", "A container"},
    });
    arguments.operand("SOURCE", first_, source_syntax() + "; the first is the default");
    arguments.operand("MOUNTPOINT", second_, "Where the remote folder is to appear");
    arguments.flag("-f,--foreground", request_.foreground, "Stay in front until the unmount");
    arguments.flag("--trust-git", request_.trust_git,
                   "Serve git configuration that could run programs on this machine");
    arguments.option("--undo-quota", "MIB", undo_quota_,
                     "How much disk space the history may take (4096)");
    arguments.flag("--agent-writes", request_.agent_writes,
                   "Count writes through the mount like a command's, for undo and the wipe guard");
    arguments.option("--restore", "OTHER_SOURCE", restore_,
                     "Start a new sandbox from another's newest state, or from a kept history");
    arguments.toggle(
        "adopt", request_.start.adopt,
        "Let a mirror take the files that the sandbox has; --no-adopt leaves them there");
    arguments.hidden_flag("--end-with-machine", request_.ends_with_machine);
    arguments.hidden_flag("--from-mount-helper", request_.from_mount_helper);
    arguments.option("-o", "OPTIONS", mount_options_,
                     "Mount options: ro, exec, allow_other, port=N, IdentityFile=FILE, ...");
    flags_.declare(arguments);
  }

  Result<int> run() override {
    if (!first_ || (!second_ && looks_like_source(*first_)))
      return usage_error("MOUNTPOINT is required");
    const Status parsed = parse_request();
    if (parsed.code() == EINVAL) return usage_error(parsed.error().message);
    TRY(parsed);
    request_.mountpoint = TRY(resolve_mountpoint(second_ ? *second_ : *first_));
    Daemon::set_up_process();
    Console console;
    if (const std::unique_ptr<Relogin> relogin = Relogin::find(request_, console))
      return log_in_again(*relogin);
    return run_daemon(std::move(request_));
  }

 private:
  Status parse_request() {
    // For fstab's `user`, mount(8) drops HOME, and mount.fuse3 then takes the caller for root.
    if (const char* home = std::getenv("HOME");
        request_.from_mount_helper && ::getuid() != 0 && home && std::string_view(home) == "/root")
      ::unsetenv("HOME");
    for (const std::string& text : mount_options_) TRY(apply_mount_options(request_, text));
    TRY(flags_.apply(request_.settings));
    if (undo_quota_) request_.undo_quota = TRY(parse_undo_quota(*undo_quota_));
    if (second_ && first_->empty()) return Error{EINVAL, "SOURCE is empty"};
    if (restore_ && restore_->empty()) return Error{EINVAL, "--restore needs a source"};
    if (restore_) request_.start.restore = *restore_;
    const bool restores = !request_.start.restore.empty();
    if (restores) TRY(prepare_restore(request_));
    TRY(resolve_settings(request_.settings, second_ ? *first_ : ""));
    if (restores && *request_.settings.attach_only)
      return Error{EINVAL, "--attach-only never fills a sandbox, so it cannot go with --restore"};
    if (request_.start.adopt == true && (restores || *request_.settings.mode != Mode::kMirror))
      return Error{
          EINVAL,
          restores ? "--restore fills a new sandbox, so it cannot go with --adopt"
                   : "--adopt needs --mode mirror; remote mode shows the sandbox's files anyway"};
    return {};
  }

  // With one operand, it is the mountpoint.
  std::optional<std::string> first_;
  std::optional<std::string> second_;
  std::optional<std::string> undo_quota_;
  std::optional<std::string> restore_;
  std::vector<std::string> mount_options_;
  SettingsFlags flags_;
  MountRequest request_;
};

}  // namespace

std::unique_ptr<Command> make_mount_command() { return std::make_unique<MountCommand>(); }

}  // namespace hermitfs
