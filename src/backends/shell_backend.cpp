#include "backends/shell_backend.h"

#include <fmt/format.h>

#include <filesystem>

#include "base/text.h"
#include "transport/bootstrap.h"
#include "transport/process_channel.h"

namespace hermitfs {
namespace {

// rm cannot empty a read-only folder, hence the chmod. Neither follows a link below the top.
std::string removal_script(const SandboxRecord& record) {
  std::string script = R"(remove() {
  [ -L "$1" ] || chmod -R u+rwX -- "$1" 2>/dev/null
  rm -rf -- "$1" || exit
}
)";
  for (const std::string& folder : {record.agent_folder, record.root_path})
    if (!folder.empty()) script += fmt::format("remove {}\n", shell_quote(folder));
  // OpenClaw takes a scope's folder for seeded as long as it exists, even if it is empty.
  if (const auto scope = std::filesystem::path(record.root_path).parent_path();
      scope.filename().native().starts_with("openclaw-"))
    script += fmt::format("rmdir -- {} 2>/dev/null || :\n", shell_quote(scope.native()));
  return script;
}

}  // namespace

Result<Backend::MachineState> ShellBackend::lookup(const SandboxRecord& record) {
  Link link(link_options(record, "look"));
  TRY(link.open());
  const std::optional<RootInfo> root = link.welcome().root;
  if (!record.was_served() ||
      (root && root->attr.id == record.root_id && root->path == record.root_path))
    return MachineState::kRunning;
  return Error{kMachineGone, printable(record.source) + " was deleted or replaced"};
}

Status ShellBackend::remove(const LockedRecord& locked) {
  SandboxRecord ours = locked.record;
  if (!ours.was_served()) return {};
  const Result<MachineState> found = lookup(ours);
  if (!found) return found.code() == kMachineGone ? Status() : found.error();
  // Another folder may have taken the agent folder's place, too.
  if (ours.agent_folder_id != FileId() &&
      TRY(FolderProbe(*this, ours, ours.agent_folder).folder_id()) != ours.agent_folder_id)
    ours.agent_folder.clear();
  const auto shell = TRY(open_process_channel(TRY(shell_program(true))));
  return explained(run_remote_script(*shell, removal_script(ours), {{}, 1h}));
}

Status ShellBackend::explained(Status status) const {
  return status.code() == kShellClosed ? explain_exit(status.error().message) : status;
}

Result<std::unique_ptr<Channel>> ShellBackend::dial(const SandboxRecord& record,
                                                    const Attempt& attempt) {
  const Program program = TRY(shell_program(attempt.first));
  auto shell = TRY(open_process_channel(program));
  const Deadline deadline{attempt.stop, program.may_prompt ? 10min : 1min,
                          shell_starts_late_ ? Clock::duration() : shell_start_limit()};
  const Status started = explained(start_agent(*shell, *settings().remote_dir, deadline));
  if (started.code() == kShellStartedLate) {
    shell_starts_late_ = true;
    shell.reset();
    return dial(record, attempt);
  }
  TRY(started);
  return shell;
}

}  // namespace hermitfs
