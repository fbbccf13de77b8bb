#include "sandbox/undelivered.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "base/xdg.h"
#include "remotefs/change_journal.h"
#include "remotefs/refused_copies.h"
#include "sandbox/locks.h"
#include "sandbox/registry.h"

namespace hermitfs {

Result<std::string> refused_folder(const SandboxRecord& record) {
  return TRY(state_home_path()) + "/refused/" + record.id;
}

Status check_delivered(const SandboxRecord& record, const std::string& otherwise) {
  if (!ChangeJournal::holds_changes(TRY(record.state_path()))) return {};
  return Error{EBUSY, fmt::format("{} may lack changes that write-behind has kept on the host; "
                                  "mount it to deliver them{}",
                                  printable(record.source), otherwise)};
}

Status check_not_abandoned(const SandboxRecord& record) {
  Status delivered = check_delivered(record);
  if (delivered || std::ranges::all_of(TRY(mountpoints_of(record)), daemon_has_died))
    return delivered;
  return {};
}

// A registry that cannot be read must not keep a dead mount in place.
Status check_delivered_at(const std::string& mountpoint) {
  Result<Registry> registry = Registry::open();
  const auto records = registry ? registry->all() : registry.error();
  for (const SandboxRecord& record : records.value_or({})) {
    Status delivered = check_delivered(record);
    if (!delivered && std::ranges::count(mountpoints_of(record).value_or({}), mountpoint) > 0)
      return delivered;
  }
  return {};
}

Status keep_undelivered(const SandboxRecord& record, const Notify& notify) {
  const std::string state = TRY(record.state_path());
  if (!ChangeJournal::holds_changes(state)) return {};
  const ChangeJournal journal = TRY(ChangeJournal::open(state, record.root_id));
  const std::string folder = TRY(refused_folder(record));
  TRY(copy_refused(journal.changes(), nullptr, folder));
  notify(fmt::format("{} changes through the mount may never have reached {}{}",
                     journal.entries().size(), printable(record.source),
                     ::access(folder.c_str(), F_OK) == 0
                         ? "; the files that they wrote are in " + printable(folder)
                         : ""));
  return {};
}

}  // namespace hermitfs
