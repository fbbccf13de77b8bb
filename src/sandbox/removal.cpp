#include "sandbox/removal.h"

#include <fmt/format.h>

#include <algorithm>

#include "backends/backend.h"
#include "base/text.h"
#include "remotesync/rescue.h"
#include "sandbox/kept_undo.h"
#include "sandbox/locks.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/rescue_base.h"

namespace hermitfs {
namespace {

Result<std::string> save_before_removal(Backend& backend, const Reservation& reservation,
                                        const Notify& notify) {
  const Status found = backend.look(reservation.record);
  if (found.code() == kMachineGone) {
    notify(found.error().message + "; there is nothing left to save");
    return std::string();
  }
  TRY(found);
  Link link(backend.link_options(reservation.record, "rescue"));
  TRY(link.open());
  return archive_work(link, reservation.record,
                      TRY(reservation.registry.reserve_archive(reservation.record)));
}

Result<std::string> save_and_remove(const Reservation& reservation, const RemovalOptions& options) {
  using enum SandboxRecord::State;
  SandboxRecord& record = reservation.record;
  const Settings settings = TRY(settings_to_reach(record, options.reach_with));
  const std::unique_ptr<Backend> backend = Backend::create(settings);
  const std::string source = printable(record.source);

  // A retry saves nothing: what is left may be half deleted, and would replace a whole archive.
  Result<std::string> saved = std::string();
  if (!record.removing()) {
    if (!options.discard && record.was_served())
      saved = save_before_removal(*backend, reservation, options.notify);
    if (!saved)
      return Error{
          saved.code(),
          fmt::format(
              "{} was not removed, since its work could not be saved: {}. Try "
              "again{}",
              source, saved.error().message,
              saved.code() == kMachineDormant ? "" : ", or give --discard to lose that work")};
    record.state = record.state == kPending ? kRemovingPending : kRemoving;
    TRY(reservation.store());
  }
  if (const Status removed = backend->remove(reservation); !removed)
    return Error{EIO,
                 fmt::format("{} could not be removed: {}. It stays on record; retry with {}. {}",
                             source, removed.error().message, recreate_command(record.source),
                             advice_to_forget(record.source))};
  return saved;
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

  Removal removal{record->owned && !options.forget ? kRemoved : kForgotten};
  if (record->owned && options.forget)
    options.notify(fmt::format("{} is left as it is. {}", printable(source),
                               advice_for_unrecorded(record->id)));
  if (removal.outcome == kRemoved)
    removal.saved = TRY(save_and_remove({registry, *record, lock.fd()}, options));
  removal.undo = TRY(keep_undo(*record));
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
  if (record.has_expired(now) && Backend::create(settings)->look(record).code() == kMachineGone)
    return "it has expired";
  if (is_past(record.used_s, *settings.prune_idle))
    return "it was unused for over " + format_duration(*settings.prune_idle);
  if (is_past(record.created_s, *settings.prune_age))
    return "it is older than " + format_duration(*settings.prune_age);
  return std::nullopt;
}

WallTime time_to_save(const SandboxRecord& record) {
  const std::chrono::seconds lifetime(record.expires_s - record.created_s);
  return time_from_seconds(record.expires_s) - std::min<std::chrono::seconds>(lifetime / 4, 5min);
}

Result<std::string> archive_work(Link& link, const SandboxRecord& record, const std::string& path) {
  const sync::Manifest base = TRY(rescue_base(record, path.substr(0, path.rfind('/'))));
  const RescueReport report = TRY(rescue(link, base, {.archive_path = path}));
  if (!report.incomplete) return report.saved ? path : std::string();
  Error error = *report.incomplete;
  if (report.saved) error.message += fmt::format(" (the rest is in {})", printable(path));
  return error;
}

}  // namespace hermitfs
