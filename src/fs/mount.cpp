#include "fs/mount.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <array>
#include <cstdio>

#include "base/text.h"
#include "fs/callbacks.h"
#include "fs/device_io.h"
#include "fs/event_relay.h"

namespace hermitfs {
namespace {

// Every call that waits for the sandbox holds a thread, and `df` must still find one.
constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kMaxIdleThreads = 12;

// What libfuse last complained of on this thread.
thread_local std::string libfuse_error;

void log_libfuse(fuse_log_level, const char* format, va_list arguments) {
  std::array<char, 1024> line{};
  std::vsnprintf(line.data(), line.size(), format, arguments);
  std::string_view text = line.data();
  if (text.ends_with('\n')) text.remove_suffix(1);
  libfuse_error += printable(text);
  spdlog::debug("{}", printable(text));
}

std::string option_text(const MountOptions& options) {
  char* joined = nullptr;
  fuse_opt_add_opt(&joined, "nosuid,nodev,noexec,default_permissions,subtype=hermitfs");
  fuse_opt_add_opt_escaped(&joined, ("fsname=" + options.source).c_str());
  for (const std::string& option : options.fuse_options)
    fuse_opt_add_opt_escaped(&joined, option.c_str());
  return std::unique_ptr<char, decltype(&std::free)>(joined, std::free).get();
}

// It takes no field that the filesystem would have to give, since nothing answers yet.
Result<dev_t> device_at(const std::string& mountpoint) {
  struct statx found {};
  TRY(check_call(::statx(AT_FDCWD, mountpoint.c_str(), AT_STATX_DONT_SYNC, 0, &found),
                 printable(mountpoint)));
  return makedev(found.stx_dev_major, found.stx_dev_minor);
}

}  // namespace

Mount::Mount(Tree& tree, const MountOptions& options)
    : listened_(options.listener != nullptr ? with_listener(tree, *options.listener) : nullptr),
      filesystem_(listened_ ? *listened_ : tree, *this, options.root_path, options.observed),
      events_(std::make_unique<EventRelay>(filesystem_, tree, options.mountpoint)) {}

Result<std::unique_ptr<Mount>> Mount::create(Tree& tree, const MountOptions& options) {
  std::unique_ptr<Mount> mount(new Mount(tree, options));
  fuse_set_log_func(log_libfuse);
  libfuse_error.clear();
  fuse_args arguments{};
  for (const std::string& argument : {std::string("hermitfs"), "-o" + option_text(options)})
    fuse_opt_add_arg(&arguments, argument.c_str());
  const fuse_lowlevel_ops callbacks = filesystem_callbacks();
  mount->session_ =
      fuse_session_new(&arguments, &callbacks, sizeof callbacks, &mount->callback_data_);
  fuse_opt_free_args(&arguments);
  if (mount->session_ == nullptr) return Error{EINVAL, "bad mount options: " + libfuse_error};
  if (fuse_session_mount(mount->session_, options.mountpoint.c_str()) != 0)
    return Error{EPERM, libfuse_error.empty() ? "fusermount3 refused" : libfuse_error}.within(
        "cannot mount at " + printable(options.mountpoint));
  ::fcntl(fuse_session_fd(mount->session_), F_SETFD, FD_CLOEXEC);
  TRY(take_over_device_io(mount->session_));
  const dev_t device = TRY(device_at(options.mountpoint));
  mount->filesystem_.invalidator().start();
  mount->events_->start(device);
  return mount;
}

void Mount::stop_threads() {
  filesystem_.invalidator().stop();
  events_->stop();
}

Mount::~Mount() {
  stop_threads();
  if (session_ != nullptr) fuse_session_destroy(session_);
}

Status Mount::serve() {
  const std::unique_ptr<fuse_loop_config, decltype(&fuse_loop_cfg_destroy)> config(
      fuse_loop_cfg_create(), fuse_loop_cfg_destroy);
  fuse_loop_cfg_set_max_threads(config.get(), kMaxThreads);
  fuse_loop_cfg_set_idle_threads(config.get(), kMaxIdleThreads);
  const int ended = fuse_session_loop_mt(session_, config.get());
  if (ended < 0) return os_error("serving the mount", -ended);
  stop_threads();
  fuse_session_unmount(session_);  // the kernel has let go, so this only tidies up
  return {};
}

void Mount::pause_events() { events_->pause(); }

std::string Mount::watch_problem() const { return events_->problem(); }

int Mount::invalidate_inode(NodeId node, bool pages) {
  return fuse_lowlevel_notify_inval_inode(session_, node, pages ? 0 : -1, 0);
}

int Mount::invalidate_entry(const NodeTable::Name& entry) {
  const auto& [parent, name] = entry;
  return fuse_lowlevel_notify_inval_entry(session_, parent, name.c_str(), name.size());
}

int Mount::expire_entry(const NodeTable::Name& entry) {
  const auto& [parent, name] = entry;
#if FUSE_MINOR_VERSION < 15
  return fuse_lowlevel_notify_expire_entry(session_, parent, name.c_str(), name.size(),
                                           FUSE_LL_EXPIRE_ONLY);
#else
  return fuse_lowlevel_notify_expire_entry(session_, parent, name.c_str(), name.size());
#endif
}

}  // namespace hermitfs
