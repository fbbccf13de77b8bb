#include "sandbox/sandbox.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/text.h"
#include "history/replaced_workspace.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/saved_work.h"
#include "sandbox/undelivered.h"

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
                                                  const std::string& mountpoint, Notify notify,
                                                  SandboxStart start) {
  TRY(check_host_folder(settings.workspace));
  TRY(check_host_folder(settings.agent_workspace));
  Registry registry = TRY(Registry::open(notify));
  std::unique_ptr<Sandbox> sandbox(
      new Sandbox(std::move(registry), mountpoint, std::move(notify), std::move(start)));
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
  TRY(choose_origin());
  TRY(mention_other_mirrors());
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
    // A backend takes a mount for a sign that the machine lives, but this one is dead.
    const std::vector<std::string> mountpoints = TRY(mountpoints_of(record_));
    if (asked.backend->traits.costs_money && std::ranges::count(mountpoints, mountpoint_) > 0)
      if (const auto state = backend_->lookup(record_); state.code() == kMachineGone)
        return state.error();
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
  const bool adopts = start_.adopt == true;
  const MergedSettings merged = TRY(merge_with_record(asked, record_, adopts));
  if (adopts) {
    TRY(await_ending_mounts(record_, notify_));
    TRY(check_delivered(record_, ", before --adopt"));
    for (const std::string& mountpoint : TRY(mountpoints_of(record_)))
      if (mountpoint != mountpoint_)
        return Error{EBUSY, fmt::format("{} is mounted at {}; unmount it before --adopt",
                                        printable(record_.source), printable(mountpoint))};
  }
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

// Each mirror passes its sandbox's changes on to the other sandbox, by way of the workspace.
Status Sandbox::mention_other_mirrors() {
  if (*settings().mode != Mode::kMirror) return {};
  const std::string& workspace = *settings().workspace;
  for (const SandboxRecord& other : TRY(registry_.all())) {
    const Result<Settings> theirs = recorded_settings(other);
    if (other.id == record_.id || !theirs || *theirs->mode != Mode::kMirror ||
        !(folder_contains(*theirs->workspace, workspace) ||
          folder_contains(workspace, *theirs->workspace)))
      continue;
    for (const std::string& mountpoint : TRY(mountpoints_of(other)))
      notify_(fmt::format(
          "{} is mirrored already, to {} at {}. What either sandbox changes there reaches the "
          "other "
          "too; to keep them apart, give each a workspace of its own, or use remote mode",
          printable(*theirs->workspace), printable(other.source), printable(mountpoint)));
  }
  return {};
}

Status Sandbox::choose_origin() {
  if (!start_.restore.empty()) origin_ = {TRY(find_history(registry_, start_.restore)), true};
  if (record_.was_served() || record_.restore_stage != SandboxRecord::RestoreStage::kNone)
    return {};
  if (const std::optional<NamedHistory> lost = TRY(find_predecessor(record_.source));
      lost && is_followed(*lost, settings(), origin_))
    origin_ = {*lost};
  return {};
}

Result<sync::FirstSync> Sandbox::plan_first_sync() const {
  using enum sync::FirstSync::Policy;
  const bool restores = record_.restore_stage == SandboxRecord::RestoreStage::kSent;
  if (!restores && start_.adopt != true)
    return sync::FirstSync{start_.adopt.has_value() ? kLeaveAlone : kRefuseProject};

  sync::FirstSync first_sync{kAdopt};
  const auto history = TRY(open_history(record_, UINT64_MAX, notify_));
  if (restores) first_sync.project = TRY(history::restored_project(*history));
  const std::optional<history::PlaceRecord> place = TRY(history->workspace());
  using Knowledge = history::HistorySettings::Knowledge;
  const auto workspace = TRY(PinnedTree::pin(*settings().workspace));
  if (!place || place->folder != *settings().workspace ||
      TRY(history::is_replaced(*history, *workspace)))
    TRY(history->set_knowledge(Knowledge::kNothing));
  // A mirror is adopted only because its workspace was replaced, and its bases are the old one's.
  if (place && TRY(history->settings()).knowledge != Knowledge::kNothing &&
      (restores || !place->mirrored))
    first_sync.ancestors = TRY(history::bases_in(*history, place->id));
  TRY(history::change_workspace(*history, *settings().workspace, true));
  return first_sync;
}

Status Sandbox::note_start(const Status& outcome) {
  // The record of a first mount that was refused must not bind the next one to mirror mode.
  if (outcome.code() == sync::kHoldsProject && !earlier_root_ && !record_.owned) {
    record_.root_path.clear();
    const SandboxLock lock = TRY(SandboxLock::take(record_.source, notify_));
    TRY(registry_.store(record_));
  }
  TRY(outcome);
  const bool restores = record_.restore_stage != SandboxRecord::RestoreStage::kNone;
  if (!earlier_root_ || restores) TRY(cancel_succession(record_.source));
  if (!restores) return {};
  const SandboxLock lock = TRY(SandboxLock::take(record_.source, notify_));
  const Lock registry_lock(mutex_);
  SandboxRecord latest = TRY(registry_.find(record_.source)).value_or(record_);
  latest.restore_stage = SandboxRecord::RestoreStage::kNone;
  return registry_.store(latest);
}

bool Sandbox::has_run_out() const {
  return record_.has_expired(wall_time_now()) && backend_->lookup(record_).code() == kMachineGone;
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
  TRY(keep_history(record_, true)).announce(notify_);
  TRY(keep_commits(record_, notify_));
  TRY(keep_undelivered(record_, notify_));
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
  if (!latest || latest->was_served() || latest->seeding ||
      latest->restore_stage != SandboxRecord::RestoreStage::kNone ||
      !latest->agent_folder.empty() || TRY(registry_.is_mounted(*latest)))
    return {};
  return registry_.forget(*latest);
}

}  // namespace hermitfs
