#include "daemon/daemon.h"

#include <fmt/chrono.h>
#include <fmt/core.h>
#include <poll.h>
#include <sched.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/mount_table.h"
#include "base/text.h"
#include "daemon/exec_session.h"
#include "daemon/log.h"
#include "daemon/lost_writes.h"
#include "daemon/preflight.h"
#include "daemon/requests.h"
#include "daemon/status_report.h"
#include "daemon/sync_requests.h"
#include "policy/mirror_view.h"

namespace hermitfs {
namespace {

// The daemon's umask is 0, since the kernel has applied each caller's own already. The programs
// that a dial starts, a local sandbox's commands among them, must get the user's instead. A dial
// has its thread to itself, and a thread can have its own umask.
Dialer keeping_users_umask(Dialer dial) {
  const mode_t users = ::umask(0);
  ::umask(users);
  return [dial = std::move(dial), users](std::stop_token stop) -> Result<std::unique_ptr<Channel>> {
    TRY(check_call(::unshare(CLONE_FS), "unshare"));
    ::umask(users);
    return dial(std::move(stop));
  };
}

void tell_and_log(ProgressSink& progress_sink, const std::string& text) {
  spdlog::info("{}", text);
  progress_sink.notice(text);
}

}  // namespace

Daemon::Daemon(MountRequest request, const SignalQueue& signals)
    : request_(std::move(request)), signals_(signals) {}

Daemon::~Daemon() {
  if (link_) link_->close();
  socket_.remove();
  control_.stop();
  if (remote_tree_) remote_tree_->observe(nullptr);
}

Status Daemon::start(ProgressSink& progress_sink) {
  const InterruptScope scope([this] { return signals_.pending(); });
  TRY(await_signalled_daemon(request_.mountpoint, [&progress_sink](const std::string& text) {
    progress_sink.notice(text);
  }));
  TRY(inspect_mountpoint(request_.mountpoint));
  TRY(check_mount_request(request_));
  TRY(check_call(::chdir("/"), "/"));
  raise_open_file_limit();

  home_.emplace(TRY(MountHome::enter(request_.mountpoint, progress_sink)));
  // Again, now that no rival can come between the look and the mount.
  const MountpointState state = TRY(inspect_mountpoint(request_.mountpoint));
  TRY(start_log_file(log_path()));
  // Until the mount is made, the one failure that ends the attempt is all that the user needs.
  mute_console_log(!spdlog::should_log(spdlog::level::debug));
  spdlog::info("hermitfs {} mounts {} at {}", HERMITFS_VERSION,
               printable(request_.settings.source()), printable(request_.mountpoint));

  TRY(connect(progress_sink));
  ::umask(0);
  TRY(mirror_ ? open_mirror(progress_sink) : open_remote_tree());
  TRY(InterruptScope::check());
  TRY(attach(state));
  home_->mounted();
  mute_console_log(false);

  if (state == MountpointState::kHoldsFiles)
    progress_sink.notice(printable(request_.mountpoint) +
                         " holds files, which the mount now hides");
  if (const auto expiry = sandbox_->expiry())
    tell_and_log(progress_sink, fmt::format("the sandbox expires at {:%Y-%m-%d %H:%M:%S} UTC",
                                            fmt::gmtime(expiry->time_since_epoch().count())));
  return {};
}

Status Daemon::connect(ProgressSink& progress_sink) {
  const auto notify = [&progress_sink](const std::string& text) {
    tell_and_log(progress_sink, text);
  };
  sandbox_ = TRY(Sandbox::acquire(request_.settings, request_.mountpoint, notify));
  const bool mirrored = *settings().mode == Mode::kMirror;

  LinkOptions options = sandbox_->link_options();
  options.dial = keeping_users_umask(std::move(options.dial));
  options.mount_key = TRY(home_->claim_key());
  options.accept_new_root = mirrored;
  link_ = std::make_unique<Link>(std::move(options));
  commands_ = std::make_unique<Commands>(*link_);
  if (mirrored) {
    workspace_ = TRY(PinnedTree::pin(*settings().workspace));
    mirror_ = TRY(Mirror::create(*link_, {.workspace = workspace_,
                                          .state_folder = sandbox_->state_folder() + "/mirror",
                                          .sandbox_id = sandbox_->id(),
                                          .read_only = *settings().read_only,
                                          .undo_quota = request_.undo_quota}));
  }

  TRY(link_->open([this] {
    if (mirror_) mirror_->warm_up();
  }));
  return sandbox_->prepare(*link_, [&progress_sink](uint64_t done, uint64_t total) {
    progress_sink.progress({"Seeding", done, total});
  });
}

Status Daemon::open_mirror(ProgressSink& progress_sink) {
  for (const std::string& text : TRY(mirror_->start(show_sync_progress(progress_sink))).notices)
    tell_and_log(progress_sink, text);
  mirror_view_ = TRY(make_mirror_view(workspace_, link_->welcome().root_is_home()));
  return {};
}

Status Daemon::open_remote_tree() {
  const std::optional<RootInfo> root = link_->welcome().root;
  if (!root) return Error{ENOENT, "the sandbox's workspace vanished just now"};
  remote_tree_ = RemoteTree::create(*link_, sandbox_->cache_folder());
  if (!request_.trust_git)
    git_guard_ =
        GitGuard::create(*remote_tree_, {root->path, request_.mountpoint, request_.executable});
  return check_not_own_sandbox(root->path);
}

// An SSH host may be this very machine. The agent would then serve the mount from the mount.
Status Daemon::check_not_own_sandbox(const std::string& root_path) {
  const std::string& mountpoint = request_.mountpoint;
  const bool below_root = folder_contains(root_path, mountpoint);
  if (!below_root && !folder_contains(mountpoint, root_path)) return {};
  std::string inside = below_root ? mountpoint.substr(root_path.size()) : "";
  inside.erase(0, inside.find_first_not_of('/'));

  const auto here = PinnedTree::pin(below_root ? mountpoint : root_path);
  if (!here) return {};
  const Result<Attr> ours = (*here)->stat({});
  const Result<Attr> theirs = remote_tree_->stat(TRY(RelPath::parse(inside)));
  if (!ours || !theirs || ours->id.inode != theirs->id.inode || ours->ctime_ns != theirs->ctime_ns)
    return {};
  return Error{EINVAL, fmt::format("the sandbox is this machine, and its workspace {} overlaps the "
                                   "mountpoint {}; choose a mountpoint outside it",
                                   printable(root_path), printable(mountpoint))};
}

MountOptions Daemon::mount_options() const {
  const std::optional<RootInfo> root = link_->welcome().root;
  MountOptions options{.mountpoint = request_.mountpoint,
                       .source = settings().source(),
                       .root_path = mirror_ || !root ? *settings().workspace : root->path,
                       .observed = !mirror_,
                       .fuse_options = request_.fuse_options};
  if (*settings().read_only) options.fuse_options.emplace_back("ro");
  if (request_.executable) options.fuse_options.emplace_back("exec");
  return options;
}

Status Daemon::attach(MountpointState state) {
  Tree& tree = mirror_      ? *mirror_view_
               : git_guard_ ? *git_guard_
                            : static_cast<Tree&>(*remote_tree_);
  sandbox_->set_stage(MountStage::kServing);
  // As late as can be: from here to the mount, the bare folder shows.
  const bool takes_over = state == MountpointState::kDead;
  if (takes_over) TRY(detach_mountpoint(request_.mountpoint, Detach::kLazily));
  Result<std::unique_ptr<Mount>> mount = Mount::create(tree, mount_options());
  if (!mount && takes_over)
    return mount.error().within("the dead mount is detached, and the new one failed");
  mount_ = TRY(std::move(mount));
  if (remote_tree_) remote_tree_->observe(&mount_->observer());

  if (const Status opened = open_control_socket(); !opened) {
    if (!takes_over) (void)detach_mountpoint(request_.mountpoint, Detach::kLazily);
    return opened;
  }
  serving_ = std::thread([this] {
    serving_status_ = mount_->serve();
    kernel_let_go_ = true;
    ending_.progress({.label = "Finishing"});
    served_.notify();
  });
  return {};
}

Status Daemon::open_control_socket() {
  control_.handle<ctl::Exec>([this](ctl::Exec request, ControlConnection& caller) {
    sandbox_->mark_used();
    std::vector<std::string>& environment = request.spec.environment;
    environment.insert(environment.begin(), settings().environment->begin(),
                       settings().environment->end());
    auto status = run_exec_session({*sandbox_, *link_, *commands_, *mount_, mirror_.get()},
                                   std::move(request.spec), caller);
    for (const std::string& text : describe_lost_writes(remote_tree_.get())) caller.notice(text);
    return status;
  });
  serve_sync_requests(control_, {*link_, *mount_, mirror_.get(), sandbox_->state_folder(),
                                 sandbox_->id(), remote_tree_.get()});
  control_.handle<ctl::Describe>(
      [this](ctl::Describe, ProgressSink&) { return ctl::StatusReport{describe()}; });
  control_.handle<ctl::AwaitEnd>(
      [this](ctl::AwaitEnd, ProgressSink& caller) -> Result<ctl::ExitStatus> {
        return ctl::ExitStatus{TRY(ending_.follow(caller))};
      });

  const MountTable table = TRY(MountTable::read());
  const MountEntry* entry = table.at(request_.mountpoint);
  if (!entry || !entry->is_hermitfs()) return Error{ENOENT, "the mount was detached at once"};
  control_.start(TRY(socket_.listen(entry->device)));
  return {};
}

std::string Daemon::describe() const {
  return status_report({.request = request_,
                        .sandbox = *sandbox_,
                        .link = *link_,
                        .mirror = mirror_.get(),
                        .remote_tree = remote_tree_.get(),
                        .git_guard = git_guard_.get(),
                        .commands = commands_->running(),
                        .log_path = log_path()});
}

Result<int> Daemon::serve() {
  const InterruptScope scope([this] { return signals_.pending(); });
  await_end();
  sandbox_->set_stage(MountStage::kEnding);
  if (kernel_let_go_) {
    serving_.join();
    spdlog::info("unmounted");
  } else {
    spdlog::warn(
        "{}: ending. {} stays mounted, and dead, until `hermitfs unmount` or `hermitfs "
        "mount`",
        ::strsignal(signals_.take()), printable(request_.mountpoint));
  }

  commands_->shut_down({ESHUTDOWN, "the mount has ended, and the command with it"});
  Result<int> outcome = do_last_work();
  if (!serving_.joinable() && !serving_status_) outcome = serving_status_.error();
  link_->close();
  ending_.conclude(outcome);
  socket_.remove();
  control_.stop();
  return outcome;
}

void Daemon::await_end() {
  std::optional<WallTime> save_time = sandbox_->save_time();
  std::array<pollfd, 2> events{{{served_.fd(), POLLIN, 0}, {signals_.fd(), POLLIN, 0}}};
  // In short steps, since poll's clock stands still while the machine sleeps.
  while (::poll(events.data(), events.size(), save_time ? 1000 : -1) <= 0) {
    if (!save_time || std::chrono::system_clock::now() < *save_time) continue;
    save_time = save_before_expiry();
  }
}

// Returns when to do it again: work goes on, and a save may fail.
std::optional<WallTime> Daemon::save_before_expiry() {
  const Result<std::string> saved = sandbox_->save_work(*link_);
  if (!saved)
    spdlog::error("the sandbox expires soon, and its work is not saved: {}", saved.error().message);
  else if (!saved->empty())
    spdlog::warn("the sandbox expires soon; its work is saved in {}", printable(*saved));
  const WallTime now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  const std::chrono::seconds left = sandbox_->expiry().value_or(now) - now;
  if (left < 20s) return std::nullopt;
  return now + left / 2;
}

// As a warning, so that it also shows where the daemon runs in front.
void Daemon::report_at_end(const std::string& text) {
  spdlog::warn("{}", text);
  ending_.notice(text);
}

Result<int> Daemon::do_last_work() {
  if (mirror_) {
    const Result<SyncReport> report = mirror_->finish(show_sync_progress(ending_));
    if (!report) return report.error().within("the last sync failed; mount again to finish it");
    for (const std::string& text : report->notices) report_at_end(text);
    TRY(save_expiring_work());
    return report->settled ? 0 : 1;
  }
  for (const std::string& text : remote_tree_->damage()) report_at_end(text);
  const std::vector<std::string> lost = describe_lost_writes(remote_tree_.get());
  for (const std::string& text : lost) report_at_end(text);
  TRY(save_expiring_work());
  return lost.empty() ? 0 : 1;
}

Status Daemon::save_expiring_work() {
  const Result<std::string> saved = sandbox_->save_work(*link_);
  if (!saved) return saved.error().within("the sandbox will expire, and its work is not saved");
  if (!saved->empty()) report_at_end("the sandbox's work is saved in " + printable(*saved));
  return {};
}

}  // namespace hermitfs
