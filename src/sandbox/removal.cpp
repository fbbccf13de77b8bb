#include "sandbox/removal.h"

#include <fmt/format.h>

#include "base/text.h"
#include "sandbox/locks.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/running_jobs.h"
#include "sandbox/saved_work.h"
#include "sandbox/undelivered.h"

namespace hermitfs {
namespace {

// Before the work is saved, so that the archive has all that they wrote.
Status end_jobs_before_removal(const SandboxRecord& record, const RemovalOptions& options) {
  const auto jobs = RunningJobs::find(record, options.reach_with);
  if (jobs && (*jobs)->empty()) return {};
  const std::string source = printable(record.source);
  const std::string situation =
      jobs ? fmt::format("{} is running {}", source, (*jobs)->describe())
           : fmt::format("{} may be running a job, and cannot be asked ({})", source,
                         jobs.error().message);
  if (!options.end_jobs)
    return Error{EBUSY, fmt::format("{}. To end that too, run {}", situation,
                                    recreate_command(record.source, "--force"))};
  options.notify(situation + (jobs ? "; ending that" : ""));
  if (const Status ended = jobs ? (*jobs)->end() : Status(); !ended)
    options.notify("a job may not have ended: " + ended.error().message);
  return {};
}

Result<std::string> save_before_removal(Backend& backend, Registry& registry,
                                        const SandboxRecord& record, const Notify& notify) {
  const auto found = backend.lookup(record);
  if (found.code() == kMachineGone) {
    notify(found.error().message + "; there is nothing left to save");
    return std::string();
  }
  TRY(found);
  Link link(backend.link_options(record, "rescue"));
  TRY(link.open());
  return archive_work(link, record, TRY(registry.reserve_archive(record)));
}

Result<std::string> save_and_remove(Registry& registry, const LockedRecord& locked,
                                    const RemovalOptions& options) {
  using enum SandboxRecord::State;
  SandboxRecord& record = locked.record;
  const auto backend = Backend::create(TRY(settings_to_reach(record, options.reach_with)));
  const std::string source = printable(record.source);

  TRY(end_jobs_before_removal(record, options));

  // A retry saves nothing: what is left may be half deleted, and would replace a whole archive.
  Result<std::string> saved = std::string();
  if (!record.removing()) {
    if (!options.discard && record.was_served())
      saved = save_before_removal(*backend, registry, record, options.notify);
    if (!saved)
      return Error{
          saved.code(),
          fmt::format(
              "{} was not removed, since its work could not be saved: {}. Try "
              "again{}",
              source, saved.error().message,
              saved.code() == kMachineDormant ? "" : ", or give --discard to lose that work")};
    record.state = record.state == kPending ? kRemovingPending : kRemoving;
    TRY(locked.store());
  }
  const Status removed = backend->remove(locked);
  if (removed) return saved;
  const std::string archive =
      saved->empty() ? "" : " Its work is saved in " + printable(*saved) + '.';
  return Error{
      EIO, fmt::format("{} could not be removed: {}.{} It stays on record; retry with {}. {}",
                       source, removed.error().message, archive, recreate_command(record.source),
                       advice_to_forget(record.source))};
}

}  // namespace

Result<Removal> remove_sandbox(Registry& registry, const std::string& source,
                               const RemovalOptions& options) {
  using enum Removal::Outcome;
  const SandboxLock lock = TRY(SandboxLock::take(source, options.notify));
  if (const std::optional<SandboxRecord> in_use = TRY(registry.find(source)))
    TRY(await_ending_mounts(*in_use, options.notify));
  std::optional<SandboxRecord> record = TRY(registry.find(source));
  if (!record) return Removal{kUnknown};
  if (options.still_wanted && !options.still_wanted(*record)) return Removal{kKept};
  if (const auto mountpoints = TRY(mountpoints_of(*record)); !mountpoints.empty())
    return Error{EBUSY, fmt::format("{} is mounted at {}; unmount it first", printable(source),
                                    printable(mountpoints.front()))};

  if (!options.discard && !options.forget)
    TRY(check_delivered(*record, ", or give --discard to lose them"));

  // A lease that has run out is followed by a restored one, whether or not it is pruned in between.
  const bool is_lost = !options.starts_afresh && record->has_expired(wall_time_now());
  if (options.starts_afresh) TRY(cancel_succession(source));
  Removal removal{record->owned && !options.forget ? kRemoved : kForgotten};
  if (record->owned && options.forget)
    options.notify(fmt::format("{} is left as it is. {}", printable(source),
                               advice_for_unrecorded(record->id)));
  if (removal.outcome == kRemoved)
    removal.saved = TRY(save_and_remove(registry, {registry, *record, lock.fd()}, options));
  removal.kept = TRY(keep_history(*record, is_lost));
  if (!options.discard) TRY(keep_commits(*record, options.notify));
  if (!options.discard) TRY(keep_undelivered(*record, options.notify));
  TRY(registry.forget(*record));
  return removal;
}

std::optional<std::string> prune_reason(const SandboxRecord& record, const Settings& settings,
                                        WallTime now) {
  const auto is_past = [now](int64_t since_s, std::chrono::milliseconds limit) {
    return limit > 0ms && now - time_from_seconds(since_s) > limit;
  };
  if (record.removing()) return "its removal was left unfinished";
  // The time on record may be an idle deadline, and this host's clock may be wrong.
  if (record.has_expired(now) && Backend::create(settings)->lookup(record).code() == kMachineGone)
    return "it has expired";
  if (is_past(record.used_s, *settings.prune_idle))
    return "it was unused for over " + format_duration(*settings.prune_idle);
  if (is_past(record.created_s, *settings.prune_age))
    return "it is older than " + format_duration(*settings.prune_age);
  return std::nullopt;
}

}  // namespace hermitfs
