#include "state_checks.h"

#include <fmt/format.h>

#include "base/text.h"
#include "base/xdg.h"
#include "sync/manifest.h"
#include "sync/undo_log.h"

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

Status check_undo(const SandboxRecord& record) {
  return sync::UndoLog::check(TRY(record.state_path()) + "/mirror/undo");
}

Status check_manifest(const SandboxRecord& record) {
  TRY(sync::load_manifest(TRY(record.manifest_path())));
  return {};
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
  note("undo", check_undo(record), "`undo` gives back what it can, and keeps the rest");
  note("manifest", check_manifest(record),
       "the next save of the sandbox's work sets it aside, and takes every file");
  note("cache", check_content_cache(record), kMountSetsAside);
}

}  // namespace hermitfs
