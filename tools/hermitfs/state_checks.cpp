#include "state_checks.h"

#include <fmt/format.h>
#include <poll.h>

#include <nlohmann/json.hpp>

#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "console.h"
#include "daemon/mount_client.h"
#include "history/history.h"
#include "sandbox/locks.h"
#include "sandbox/undelivered.h"
#include "wire/control_messages.h"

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

// A daemon that is stopped must not hang the program that people run to find out why.
Result<std::string> ask_for_status(const std::string& mountpoint) {
  constexpr int kPatienceMs = 5000;
  const std::unique_ptr<ControlConnection> daemon = TRY(TRY(find_mount(mountpoint)).connect());
  TRY(daemon->send(ctl::GetStatus{}));
  if (!poll_fd(daemon->fd(), POLLIN, kPatienceMs)) return os_error("status", ETIMEDOUT);
  Console console;
  return daemon->await_reply<std::string>(console);
}

}  // namespace

Status check_watches(const nlohmann::json& sync) {
  if (!sync.contains("unwatched")) return {};
  std::vector<std::string> sides;
  for (const auto& [side, place] :
       {std::pair("host", "on the host"), {"sandbox", "in the sandbox"}})
    if (const uint64_t count = sync.at("unwatched").at(side); count > 0)
      sides.push_back(fmt::format("{} {}", count_of(count, "folder"), place));
  if (sides.empty()) return {};
  return Error{ENOSPC, fmt::format("each command waits for a scan of {}, for lack of inotify "
                                   "watches; raise fs.inotify.max_user_watches there, unless the "
                                   "cause is gVisor or a network filesystem",
                                   fmt::join(sides, " and "))};
}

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
  if (const Status looked_after = check_not_abandoned(record); !looked_after)
    report.add("write-behind", looked_after.error());
  for (const std::string& mountpoint : mountpoints_of(record).value_or({}))
    if (const Result<std::string> status = ask_for_status(mountpoint))
      if (const Status watched = check_watches(nlohmann::json::parse(*status).at("sync")); !watched)
        report.add("watches", watched.error().within(printable(mountpoint)), false);
}

}  // namespace hermitfs
