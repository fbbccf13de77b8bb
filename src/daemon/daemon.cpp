#include "daemon/daemon.h"

#include <fmt/chrono.h>
#include <fmt/core.h>
#include <poll.h>
#include <sched.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <array>
#include <csignal>
#include <cstring>

#include "base/allocator.h"
#include "base/interrupt.h"
#include "base/mount_table.h"
#include "base/text.h"
#include "daemon/git_requests.h"
#include "daemon/log.h"
#include "daemon/preflight.h"
#include "daemon/relogin.h"
#include "git/excludes.h"

namespace hermitfs {
namespace {

// The daemon's umask is 0, since the kernel has applied each caller's own already. But the programs
// that a dial starts, and through them a local sandbox's commands, must get the user's. Each dial
// runs on a thread of its own, which unshare(CLONE_FS) gives a separate umask.
Dialer keeping_users_umask(Dialer dial) {
  const mode_t users = ::umask(0);
  ::umask(users);
  return [dial = std::move(dial), users](std::stop_token stop) -> Result<std::unique_ptr<Channel>> {
    TRY(check_call(::unshare(CLONE_FS), "unshare"));
    ::umask(users);
    return dial(std::move(stop));
  };
}

// Forwards to another sink, and copies each notice to the log.
class LoggingSink final : public ProgressSink {
 public:
  LoggingSink(ProgressSink& sink, spdlog::level::level_enum level) : sink_(sink), level_(level) {}

  void notice(const std::string& text) override {
    spdlog::log(level_, "{}", text);
    sink_.notice(text);
  }
  void progress(const ProgressUpdate& update) override { sink_.progress(update); }
  bool shows_progress() const override { return sink_.shows_progress(); }

 private:
  ProgressSink& sink_;
  spdlog::level::level_enum level_;
};

}  // namespace

void Daemon::set_up_process() {
  // The daemon lives long, and must keep no pipe of its caller's open and no other mount busy.
  ::closefrom(STDERR_FILENO + 1);
  std::signal(SIGCHLD, SIG_DFL);  // if it were ignored, exit statuses would be lost
  std::signal(SIGXFSZ, SIG_IGN);  // a write past the size limit gives EFBIG instead
  raise_open_file_limit();
  tune_allocator();
}

Daemon::Daemon(MountRequest request, const SignalQueue& signals)
    : request_(std::move(request)), signals_(signals) {}

Daemon::~Daemon() {
  if (link_) link_->close();
  control_.stop();
}

Status Daemon::start(ProgressSink& user) {
  const InterruptScope scope([this] { return signals_.pending(); });
  TRY(await_signalled_daemon(request_.mountpoint, [&](const auto& text) { user.notice(text); }));
  TRY(inspect_mountpoint(request_.mountpoint));
  TRY(check_overlaps(request_));
  TRY(check_fuse());
  TRY(check_call(::chdir("/"), "/"));

  state_folder_.emplace(TRY(MountStateFolder::lock(request_.mountpoint, user)));
  // Again under the lock, since another `hermitfs mount` may have come first.
  const MountpointState state = TRY(inspect_mountpoint(request_.mountpoint));
  TRY(start_log_file(log_path()));
  // Until the mount is made, the one failure that ends the attempt is all that the user needs.
  mute_console_log(!spdlog::should_log(spdlog::level::debug));
  spdlog::info("hermitfs {} mounts {} at {}", HERMITFS_VERSION,
               printable(request_.settings.source()), printable(request_.mountpoint));

  LoggingSink logged(user, spdlog::level::info);
  const auto notify = [logged](const std::string& text) mutable { logged.notice(text); };
  sandbox_ = TRY(Sandbox::acquire(request_.settings, request_.mountpoint, notify, request_.start));
  TRY(connect(logged));
  const mode_t users_umask = ::umask(0);
  TRY(sandbox_->note_start(mode_->start(logged)));
  TRY(start_git(*git_, *sandbox_, request_.mountpoint, users_umask, logged));
  TRY(InterruptScope::check());
  TRY(mount(state));
  state_folder_->unlock();
  mute_console_log(false);

  if (state == MountpointState::kHoldsFiles)
    user.notice(printable(request_.mountpoint) + " holds files, which the mount now hides");
  if (const auto expiry = sandbox_->expiry())
    logged.notice(fmt::format("the sandbox expires at {:%Y-%m-%d %H:%M:%S} UTC",
                              fmt::gmtime(seconds_of(*expiry))));
  return {};
}

Status Daemon::connect(ProgressSink& user) {
  LinkOptions options = sandbox_->link_options();
  login_gate_.emplace(keeping_users_umask(std::move(options.dial)));
  options.dial = [this](const std::stop_token& stop) {
    Result<std::unique_ptr<Channel>> channel = login_gate_->dial(stop);
    if (channel.code() == ESTALE) machine_gone_ = true;  // see Backend::link_options()
    return channel;
  };
  options.mount_key = TRY(state_folder_->claim_key());
  link_ = std::make_unique<Link>(std::move(options));
  commands_ = std::make_unique<Commands>(*link_);
  // Before the rules are first read, since that changes one of their files.
  if (!*settings().read_only)
    if (const Status excluded = git::exclude_temporary_files(*settings().workspace); !excluded)
      spdlog::info("`git status` may show temporary files: {}", excluded.error().message);
  forwards_ = std::make_unique<Forwards>(*link_);
  git_ = std::make_unique<git::Bridge>(*link_);
  if (*settings().mode == Mode::kMirror)
    mode_ = TRY(create_mirror_mode(*link_, request_, *sandbox_));
  else
    mode_ = create_remote_mode(*link_, request_, *sandbox_);

  TRY(link_->open([this] {
    if (!sandbox_->changes_history()) mode_->warm_up();
  }));
  return sandbox_->prepare(*link_, request_.undo_quota, user);
}

Status Daemon::mount(MountpointState state) {
  MountOptions options{.mountpoint = request_.mountpoint,
                       .source = settings().source(),
                       .fuse_options = request_.fuse_options};
  if (*settings().read_only) options.fuse_options.emplace_back("ro");
  if (request_.executable) options.fuse_options.emplace_back("exec");

  sandbox_->set_stage(MountStage::kServing);
  // A dead mount is detached as late as possible, since the bare folder shows until the new one.
  const bool takes_over = state == MountpointState::kDead;
  if (takes_over) TRY(detach_mountpoint(request_.mountpoint, Detach::kLazily));
  const Result<Mount*> mounted = mode_->mount(std::move(options));
  if (!mounted && takes_over)
    return mounted.error().within("the dead mount is detached, and the new one failed");
  mount_ = TRY(mounted);

  if (const Status opened = open_control_socket(); !opened) {
    if (!takes_over) (void)detach_mountpoint(request_.mountpoint, Detach::kLazily);
    return opened;
  }
  fuse_thread_ = std::thread([this] {
    fuse_status_ = mount_->serve();
    unmounted_ = true;
    shutdown_.progress({.label = "Finishing"});
    unmount_event_.notify();
  });
  return {};
}

// A request that acts on files starts with write_back(), to include writes through memory maps.
Status Daemon::open_control_socket() {
  runner_.emplace(*sandbox_, *link_, *commands_, *git_, *mode_, *mount_, control_);
  handle_git_requests(control_, *git_, *sandbox_, *mode_, *mount_);
  control_.handle<ctl::Sync>([this](const ctl::Sync& request, ProgressSink& caller) {
    mount_->write_back();
    return mode_->sync(request, caller);
  });
  control_.handle<ctl::Undo>([this](const ctl::Undo& request, ProgressSink& caller) {
    mount_->write_back();
    return mode_->undo(request, caller);
  });
  control_.handle<ctl::Push>([this](const ctl::Push& request, ProgressSink& caller) {
    mount_->write_back();
    return mode_->push(request, caller);
  });
  control_.handle<ctl::FindHistory>([this](ctl::FindHistory request, ProgressSink& caller) {
    if (request.is_for_reading) mode_->close_steps(caller);
    return sandbox_->record().history_path();
  });
  control_.handle<ctl::Pull>([this](const ctl::Pull& request, ProgressSink& caller) {
    mount_->write_back();
    return mode_->pull(request, caller);
  });
  control_.handle<ctl::Forward>([this](const ctl::Forward& request, ControlConnection& caller) {
    return forwards_->serve(request, caller);
  });
  control_.handle<ctl::LendChannel>([this](const auto& request, ControlConnection& caller) {
    return borrow_channel(request, caller, *login_gate_, *link_);
  });
  control_.handle<ctl::GetStatus>(
      [this](ctl::GetStatus, ProgressSink&) { return status_report(); });
  control_.handle<ctl::AwaitShutdown>([this](ctl::AwaitShutdown, ProgressSink& caller) {
    mount_->pause_events();
    return shutdown_.await(caller);
  });

  const MountTable table = TRY(MountTable::read());
  const MountEntry* entry = table.at(request_.mountpoint);
  if (!entry || !entry->is_hermitfs()) return Error{ENOENT, "the mount was detached at once"};
  return control_.start(entry->device);
}

Result<int> Daemon::serve() {
  const InterruptScope scope([this] { return signals_.pending(); });
  await_unmount_or_signal();
  sandbox_->set_stage(MountStage::kEnding);
  if (unmounted_) {
    fuse_thread_.join();
    spdlog::info("unmounted");
  } else if (!signals_.pending()) {
    spdlog::warn("the sandbox's machine is gone: ending, so that the next mount restores it");
    link_->close();
  } else {
    spdlog::warn(
        "{}: ending. {} stays mounted, and dead, until `hermitfs unmount` or `hermitfs "
        "mount`",
        ::strsignal(signals_.take()), printable(request_.mountpoint));
  }

  commands_->shut_down({ESHUTDOWN, "the mount has ended"});
  Result<int> outcome = do_last_work();
  if (!fuse_thread_.joinable() && !fuse_status_) outcome = fuse_status_.error();
  link_->close();
  shutdown_.finish(outcome);
  control_.stop();
  return outcome;
}

void Daemon::await_unmount_or_signal() {
  std::optional<WallTime> save_time = sandbox_->save_time();
  std::array<pollfd, 2> events{{{unmount_event_.fd(), POLLIN, 0}, {signals_.fd(), POLLIN, 0}}};
  // In short steps, since poll's clock stands still while the machine sleeps.
  const auto timeout = [&] { return request_.ends_with_machine ? 250 : save_time ? 1000 : -1; };
  for (Clock::time_point next_lookup; ::poll(events.data(), events.size(), timeout()) <= 0;) {
    if (save_time && wall_time_now() >= *save_time) save_time = save_before_expiry();
    if (!request_.ends_with_machine) continue;
    if (machine_gone_) return;
    // A link that rests would not notice.
    if (Clock::now() < next_lookup) continue;
    if (sandbox_->has_run_out()) return;
    next_lookup = Clock::now() + 30s;
  }
}

// Returns when to save again, since work may go on in the sandbox, and this save may have failed.
std::optional<WallTime> Daemon::save_before_expiry() {
  const Result<std::string> saved = sandbox_->save_work(*link_);
  if (!saved)
    spdlog::error("the sandbox expires soon, and its work is not saved: {}", saved.error().message);
  else if (!saved->empty())
    spdlog::warn("the sandbox expires soon; its work is saved in {}", printable(*saved));
  const WallTime now = wall_time_now();
  const std::chrono::seconds left = sandbox_->expiry().value_or(now) - now;
  if (left < 20s) return std::nullopt;
  return now + left / 2;
}

Result<int> Daemon::do_last_work() {
  // Warnings also show on the terminal of a daemon that runs in the foreground.
  LoggingSink user(shutdown_, spdlog::level::warn);
  git_->finish(user);
  const bool clean = TRY(mode_->finish(user));
  const Result<std::string> saved = sandbox_->save_work(*link_);
  if (!saved) return saved.error().within("the sandbox will expire, and its work is not saved");
  if (!saved->empty()) user.notice("the sandbox's work is saved in " + printable(*saved));
  return clean ? 0 : 1;
}

}  // namespace hermitfs
