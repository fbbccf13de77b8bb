#include "restore_flag.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "console.h"
#include "daemon/mount_client.h"
#include "sandbox/restoration.h"
#include "wire/control_messages.h"
#include "wire/git_messages.h"

namespace hermitfs {
namespace {

// It never waits for a sandbox that cannot be reached, which may be the reason for the restore.
Status record_latest_changes(const std::string& mountpoint, ProgressSink& user) {
  const MountClient client = TRY(find_mount(mountpoint));
  const std::string text = TRY(client.call(ctl::GetStatus{}, user));
  const nlohmann::json status = nlohmann::json::parse(text, nullptr, false);
  if (!status.is_object()) return Error{EPROTO, "its status cannot be read"};
  const std::string state = status.value("/link/state"_json_pointer, "");
  if (state != "up" && state != "resting") return Error{ENOTCONN, "it cannot be reached"};
  TRY(client.call(ctl::Sync{}, user));
  return client.call(ctl::KeepCommits{}, user);
}

}  // namespace

Status prepare_restore(MountRequest& request) {
  Registry registry = TRY(Registry::open());
  const NamedHistory origin = TRY(find_history(registry, request.start.restore));
  Console console;
  if (const std::optional<SandboxRecord> record = TRY(registry.find(origin.source));
      record && !origin.ended) {
    for (const std::string& mountpoint : TRY(mountpoints_of(*record)))
      if (const Status recorded = record_latest_changes(mountpoint, console); !recorded)
        console.notice("the latest changes of " + printable(origin.source) +
                       " may be missing: " + recorded.error().message);
  }
  TRY(check_restorable(origin));
  if (::access(origin.workspace.c_str(), F_OK) == 0)
    request.settings.workspace.suggest(origin.workspace, "--restore");
  return {};
}

}  // namespace hermitfs
