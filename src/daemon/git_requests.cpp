#include "daemon/git_requests.h"

#include <nlohmann/json.hpp>

namespace hermitfs {

Status start_git(git::Bridge& bridge, const Sandbox& sandbox, mode_t users_umask,
                 ProgressSink& user) {
  const Settings& settings = sandbox.settings();
  // Two first mounts must not both build the repository.
  const SandboxLock lock = TRY(SandboxLock::take(settings.source()));
  return bridge.start({.state_folder = sandbox.state_folder(),
                       .sandbox_id = sandbox.id(),
                       .workspace = *settings.workspace,
                       .mirror = *settings.mode == Mode::kMirror,
                       .seeded = sandbox.was_just_seeded(),
                       .read_only = *settings.read_only,
                       .umask = users_umask},
                      user);
}

void handle_git_requests(ControlServer& control, git::Bridge& bridge, const Sandbox& sandbox,
                         MountMode& mode, Mount& mount) {
  control.handle<ctl::ListGitRefs>([&](const ctl::ListGitRefs& request, ProgressSink&) {
    mount.write_back();
    return bridge.list(request);
  });
  control.handle<ctl::FetchGitRefs>(
      [&](const ctl::FetchGitRefs& request, ProgressSink&) { return bridge.fetch(request); });
  // The sync shows on the mount what the push has changed.
  control.handle<ctl::PushGitRef>([&](const ctl::PushGitRef& request, ProgressSink& caller) {
    const Status pushed = bridge.push(request);
    if (pushed) std::ignore = mode.sync({}, caller);
    return pushed;
  });
  control.handle<ctl::PullCommits>(
      [&](const ctl::PullCommits& request, ProgressSink& caller) -> Result<ctl::SyncResult> {
        mount.write_back();
        git::PullRequest pull{.accepted = request.accepted, .dry_run = request.dry_run};
        if (*sandbox.settings().mode == Mode::kMirror)
          pull.bring_files = [&](const std::vector<RelPath>&) -> Result<bool> {
            TRY(mode.sync({.accept_deletes = request.accept_deletes}, caller));
            return true;
          };
        git::PullOutcome outcome = TRY(bridge.pull(pull, caller));
        return ctl::SyncResult{.clean = outcome.moved, .output = std::move(outcome.output)};
      });
}

nlohmann::json describe_git(const git::Bridge& bridge) {
  const git::BridgeStatus status = bridge.status();
  if (!status.exists && status.problem.empty()) return nullptr;
  return {{"built", status.built},
          {"branch", status.branch},
          {"waiting", status.waiting},
          {"problem", status.problem}};
}

}  // namespace hermitfs
