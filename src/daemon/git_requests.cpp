#include "daemon/git_requests.h"

#include <nlohmann/json.hpp>

namespace hermitfs {
namespace {

// A mirror's sync may be unclean for paths that have nothing to do with the commits.
Result<bool> bring_committed_files(MountMode& mode, bool mirrors, const ctl::PullCommits& request,
                                   const std::vector<RelPath>& paths, ProgressSink& caller) {
  ctl::Pull pull{.accept_deletes = request.accept_deletes, .paths = paths, .accepts_paths = false};
  if (mirrors) {
    TRY(mode.sync({.accept_deletes = request.accept_deletes}, caller));
  } else if (!paths.empty()) {
    const ctl::SyncResult pulled = TRY(mode.pull(pull, caller));
    if (!pulled.clean) return false;
  }
  if (request.accepted.empty()) return true;
  pull.paths = request.accepted;
  pull.accepts_paths = true;
  return TRY(mode.pull(pull, caller)).clean;
}

}  // namespace

Status start_git(git::Bridge& bridge, const Sandbox& sandbox, const std::string& mountpoint,
                 mode_t users_umask, ProgressSink& user) {
  const Settings& settings = sandbox.settings();
  // Two first mounts must not both build the repository.
  const SandboxLock lock = TRY(SandboxLock::take(settings.source()));
  return bridge.start({.state_folder = sandbox.state_folder(),
                       .sandbox_id = sandbox.id(),
                       .mountpoint = mountpoint,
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
  control.handle<ctl::KeepCommits>(
      [&](ctl::KeepCommits, ProgressSink&) { return bridge.keep_now(); });
  control.handle<ctl::FetchGitRefs>(
      [&](const ctl::FetchGitRefs& request, ProgressSink&) { return bridge.fetch(request); });
  control.handle<ctl::PushGitRef>(
      [&](const ctl::PushGitRef& request, ProgressSink& caller) -> Status {
        std::vector<RelPath> alike = TRY(bridge.push(request));
        // The sync shows the push on the mount. The pull changes no file: it records that both
        // sides agree, so that a later one sees no conflict there.
        if (mode.sync({}, caller) && !alike.empty())
          std::ignore = mode.pull({.paths = std::move(alike), .accepts_paths = false}, caller);
        return {};
      });
  control.handle<ctl::PullCommits>(
      [&](const ctl::PullCommits& request, ProgressSink& caller) -> Result<ctl::SyncResult> {
        mount.write_back();
        const bool mirrors = *sandbox.settings().mode == Mode::kMirror;
        const git::PullRequest pull{.accepted = request.accepted,
                                    .dry_run = request.dry_run,
                                    .bring_files = [&](const std::vector<RelPath>& paths) {
                                      return bring_committed_files(mode, mirrors, request, paths,
                                                                   caller);
                                    }};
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
