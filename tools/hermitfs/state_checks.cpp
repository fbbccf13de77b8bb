#include "state_checks.h"

#include <fmt/format.h>

#include "base/text.h"
#include "base/xdg.h"
#include "history/history.h"

namespace hermitfs {
namespace {

constexpr std::string_view kMountSetsAside = "the next mount sets it aside and goes on";

Error with_way_out(Error error, std::string_view way_out) {
  if (error.code == kDamaged) error.message += fmt::format("; {}", way_out);
  return error;
}

Result<std::vector<SandboxRecord>> read_checked_registry() {
  TRY(cache_home());
  TRY(Registry::check());
  return TRY(Registry::open()).all();
}

Status check_baseline(const SandboxRecord& record) {
  return Database::check(TRY(record.state_path()) + "/mirror/baseline.db");
}

Status check_history(const SandboxRecord& record) {
  return history::History::check(TRY(record.history_path()));
}

Status check_content_cache(const SandboxRecord& record) {
  return Database::check(TRY(record.cache_folder()) + "/content.db");
}

}  // namespace

Result<std::vector<SandboxRecord>> examine_registry(DoctorReport& report) {
  Result<std::vector<SandboxRecord>> records = read_checked_registry();
  if (!records) {
    report.add("state", with_way_out(records.error(), kMountSetsAside));
    return records;
  }
  report.add("state",
             fmt::format("{} ({} on record)", printable(TRY(state_home())), records->size()));
  return records;
}

void examine_sandbox_state(const SandboxRecord& record, DoctorReport& report) {
  const auto note = [&](std::string_view name, const Status& sound, std::string_view way_out) {
    if (!sound)
      report.add(name, with_way_out(sound.error().within(printable(record.source)), way_out));
  };
  note("baseline", check_baseline(record), kMountSetsAside);
  note("history", check_history(record),
       "`undo` gives back what it can, and a mount sets aside a history that it cannot read");
  note("cache", check_content_cache(record), kMountSetsAside);
}

}  // namespace hermitfs
