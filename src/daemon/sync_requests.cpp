#include "daemon/sync_requests.h"

#include <fmt/format.h>

#include <mutex>

#include "daemon/control_server.h"
#include "daemon/lost_writes.h"
#include "daemon/pull.h"

namespace hermitfs {
namespace {

// Well within what the control socket carries.
constexpr size_t kLongestChangeList = 48 << 20;

ctl::Synced pass_on(const SyncReport& report, ProgressSink& caller) {
  for (const std::string& notice : report.notices) caller.notice(notice);
  return {report.settled};
}

// True if there are none.
bool report_lost_writes(const SyncContext& context, ProgressSink& caller) {
  const std::vector<std::string> lost = describe_lost_writes(context.remote_tree);
  for (const std::string& text : lost) caller.notice(text);
  return lost.empty();
}

Result<ctl::Synced> answer_sync(const SyncContext& context, ctl::Sync request,
                                ProgressSink& caller) {
  context.mount.write_back();
  if (context.mirror == nullptr) {
    TRY(context.link.call(msg::Barrier{}));
    context.mount.catch_up();
    return ctl::Synced{report_lost_writes(context, caller)};
  }
  const SyncReport report =
      TRY(context.mirror->sync(request.accept_deletes, show_sync_progress(caller)));
  return pass_on(report, caller);
}

Result<ctl::Synced> answer_undo(const SyncContext& context, ProgressSink& caller) {
  if (context.mirror == nullptr)
    return Error{EINVAL, "there is nothing to undo: in remote mode, no command changes the host"};
  context.mount.write_back();
  return pass_on(TRY(context.mirror->undo()), caller);
}

Result<ctl::Synced> answer_pull(const SyncContext& context, ctl::Pull request,
                                ProgressSink& caller) {
  if (context.mirror != nullptr)
    return Error{EINVAL,
                 "in mirror mode the workspace on the host is the copy; run `hermitfs sync`, and "
                 "copy from there"};
  context.mount.write_back();
  TRY(context.link.call(msg::Barrier{}));
  Pulled pulled = TRY(pull(context.link,
                           {.destination = std::move(request.destination),
                            .dry_run = request.dry_run,
                            .accept_deletes = request.accept_deletes,
                            .state_folder = context.state_folder + "/pulls",
                            .sandbox_id = context.sandbox_id},
                           show_sync_progress(caller)));
  if (pulled.changes.size() > kLongestChangeList) {
    pulled.changes.resize(pulled.changes.rfind('\n', kLongestChangeList) + 1);
    caller.notice("the list of changes is too long, and was cut short");
  }
  const bool whole = report_lost_writes(context, caller);
  return ctl::Synced{pass_on(pulled.report, caller).settled && whole, std::move(pulled.changes)};
}

}  // namespace

void serve_sync_requests(ControlServer& server, const SyncContext& context) {
  server.handle<ctl::Sync>([context](ctl::Sync request, ProgressSink& caller) {
    return answer_sync(context, request, caller);
  });
  server.handle<ctl::Undo>(
      [context](ctl::Undo, ProgressSink& caller) { return answer_undo(context, caller); });
  server.handle<ctl::Pull>([context, pulling = std::make_shared<std::mutex>()](
                               ctl::Pull request, ProgressSink& caller) -> Result<ctl::Synced> {
    const std::lock_guard turn(*pulling);
    return answer_pull(context, std::move(request), caller);
  });
}

SyncProgress show_sync_progress(ProgressSink& progress_sink) {
  return [&progress_sink](uint64_t files, uint64_t bytes) {
    progress_sink.progress({fmt::format("Syncing: {} files,", files), bytes});
  };
}

}  // namespace hermitfs
