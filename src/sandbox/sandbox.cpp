#include "sandbox/sandbox.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/text.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/saved_work.h"

namespace hermitfs {
namespace {

// Finds a mistyped folder before a machine is paid for.
Status check_host_folder(const Settings::Text& folder) {
  if (folder->empty()) return {};
  const std::string what = fmt::format("{} {}", folder.origin, printable(*folder));
  struct stat found {};
  TRY(check_call(::stat(folder->c_str(), &found), what));
  return S_ISDIR(found.st_mode) ? Status() : os_error(what, ENOTDIR);
}

}  // namespace

Result<std::unique_ptr<Sandbox>> Sandbox::acquire(const Settings& settings,
                                                  const std::string& mountpoint, Notify notify) {
  TRY(check_host_folder(settings.workspace));
  TRY(check_host_folder(settings.agent_workspace));
  Registry registry = TRY(Registry::open(notify));
  std::unique_ptr<Sandbox> sandbox(new Sandbox(std::move(registry), mountpoint, std::move(notify)));
  TRY(sandbox->open(settings));
  return sandbox;
}

Sandbox::~Sandbox() {
  if (!marker_) return;
  if (record_.was_served()) touch();
  marker_.reset();
  if (!record_.was_served() && !settings().backend->traits.costs_money)
    std::ignore = drop_unused_record();
}

Status Sandbox::open(const Settings& asked) {
  const SandboxLock lock = TRY(SandboxLock::take(asked.source(), notify_));
  Status provisioned = provision(asked, lock);
  if (provisioned.code() == kMachineGone && !*asked.attach_only) {
    TRY(forget_dead(provisioned.error()));
    provisioned = provision(asked, lock);
  }
  TRY(provisioned);
  if (record_.was_served()) earlier_root_ = record_.root_id;
  state_folder_ = TRY(record_.state_folder());
  cache_folder_ = TRY(record_.cache_folder());
  marker_.emplace(TRY(MountMarker::make(record_, mountpoint_)));
  return {};
}

Status Sandbox::provision(const Settings& asked, const SandboxLock& lock) {
  std::optional<SandboxRecord> found = TRY(registry_.find(asked.source()));
  if (found && TRY(cancel_failed_creation(asked, {registry_, *found, lock.fd()}))) found.reset();
  if (found) {
    record_ = std::move(*found);
    backend_ = Backend::create(TRY(follow_record(asked)));
    // A sandbox has one mirror at a time.
    if (*settings().mode == Mode::kMirror) TRY(await_ending_mounts(record_, notify_));
  } else {
    record_ = TRY(new_record(asked));
    backend_ = Backend::create(asked);
    TRY(mention_same_names(asked));
  }
  TRY(backend_->check_mountpoint(mountpoint_));

  const LockedRecord locked{registry_, record_, lock.fd()};
  TRY(backend_->provision(locked, notify_));
  record_.state = SandboxRecord::State::kReady;
  record_.used_s = seconds_of(wall_time_now());
  return locked.store();
}

// A creation that failed must not bind the next mount to its flags.
Result<bool> Sandbox::cancel_failed_creation(const Settings& asked, const LockedRecord& locked) {
  const SandboxRecord& record = locked.record;
  if (!record.never_ready() || !record.owned || *asked.attach_only) return false;
  const MergedSettings merged = TRY(merge_with_record(asked, record));
  const Result<bool> cancelled = Backend::create(TRY(settings_to_reach(record, asked)))
                                     ->cancel_creation(locked, !merged.conflict.empty());
  // If the provider does not answer, the record stays, and provisioning will report the cause.
  if (cancelled.code() == EINTR) return cancelled.error();
  if (!cancelled || !*cancelled) return false;
  TRY(registry_.forget(record));
  return true;
}

// Returns the settings for this mount: `asked`, merged with the record's.
Result<Settings> Sandbox::follow_record(const Settings& asked) {
  if (record_.removing())
    return Error{EBUSY, fmt::format("the removal of {} is unfinished; finish it with {}",
                                    printable(record_.source), recreate_command(record_.source))};
  const MergedSettings merged = TRY(merge_with_record(asked, record_));
  const BackendTraits& traits = asked.backend->traits;
  if (!merged.conflict.empty()) {
    // Other settings need no recreate if the machine is gone anyway.
    if (traits.costs_money && !*asked.attach_only) {
      const auto found = Backend::create(TRY(settings_to_reach(record_, asked)))->lookup(record_);
      if (found.code() == kMachineGone) return found.error();
    }
    return Error{EEXIST, merged.conflict};
  }
  for (const std::string& notice : merged.notices) notify_(notice);
  // A shared machine is not contacted before prepare(), so new options are recorded there. A typing
  // mistake then cannot replace the ones that work.
  if (!traits.shares_machine() || !record_.was_served())
    record_.options = options_to_record(merged.settings);
  return merged.settings;
}

// Whoever changes the backend and keeps the name may well expect to keep the files.
Status Sandbox::mention_same_names(const Settings& asked) {
  if (asked.backend->traits.names_host) return {};
  for (const SandboxRecord& other : TRY(registry_.all()))
    if (other.source.ends_with("://" + *asked.name))
      notify_(
          fmt::format("{} is on another backend and keeps its own files; to be rid of it, a "
                      "recreate is needed: {}",
                      printable(other.source), recreate_command(other.source)));
  return {};
}

// Drops the record of a machine that is proved gone, so that a new one can take its name.
Status Sandbox::forget_dead(const Error& proof) {
  TRY(await_ending_mounts(record_, notify_));
  if (const auto mountpoints = TRY(mountpoints_of(record_));
      std::ranges::count(mountpoints, mountpoint_) != std::ssize(mountpoints))
    return Error{proof.code, fmt::format("{}. Unmount it everywhere ({}) to get a new one",
                                         proof.message, printable(mountpoints.front()))};
  std::string notice = proof.message + "; making a new one";
  for (const SavedWork& work : TRY(registry_.saved_work()))
    if (work.path.find(record_.id) != std::string::npos)
      notice += ". The old one's work is in " + printable(work.path);
  notify_(notice);
  if (const std::string undo = TRY(keep_undo(record_)); !undo.empty())
    notify_(explain_kept_undo(undo));
  TRY(keep_commits(record_, notify_));
  return registry_.forget(record_);
}

void Sandbox::set_stage(MountStage stage) {
  if (const Status stored = marker_->set_stage(stage); !stored)
    spdlog::warn("{}", stored.error().message);
}

void Sandbox::mark_used() {
  const Lock lock(mutex_);
  if (Clock::now() - touched_ > 5min) touch();
}

void Sandbox::touch() {
  touched_ = Clock::now();
  if (const Status stored = registry_.touch(record_); !stored)
    spdlog::warn("{}", stored.error().message);
}

std::optional<WallTime> Sandbox::expiry() const {
  if (record_.expires_s == 0) return std::nullopt;
  return time_from_seconds(record_.expires_s);
}

std::optional<WallTime> Sandbox::save_time() const {
  if (record_.expires_s == 0 || !record_.owned) return std::nullopt;
  return time_to_save(record_);
}

Result<std::string> Sandbox::save_work(Link& link) {
  if (!save_time()) return std::string();
  Lock lock(mutex_);
  const std::string path = TRY(registry_.reserve_archive(record_));
  lock.unlock();
  return archive_work(link, record_, path);
}

// A mistyped host or a missing bubblewrap should leave nothing for `list` to show.
Status Sandbox::drop_unused_record() {
  const SandboxLock lock = TRY(SandboxLock::take(record_.source));
  const std::optional<SandboxRecord> latest = TRY(registry_.find(record_.source));
  if (!latest || latest->was_served() || latest->seeding || !latest->agent_folder.empty() ||
      TRY(registry_.is_mounted(*latest)))
    return {};
  return registry_.forget(*latest);
}

}  // namespace hermitfs
