#include "daemon/command_runner.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <thread>

#include "base/interrupt.h"
#include "exec/jobs.h"
#include "exec/relay.h"

namespace hermitfs {
namespace {

// A caller that gave up while the sandbox was awaited must not have its command run after all.
Status check_caller_waits(const ControlConnection& caller) {
  return caller.peer_left() ? Error{EINTR, "interrupted"} : Status();
}

}  // namespace

CommandRunner::CommandRunner(Sandbox& sandbox, Link& link, Commands& commands, git::Bridge& git,
                             MountMode& mode, Mount& mount, ControlServer& control)
    : sandbox_(sandbox),
      link_(link),
      commands_(commands),
      git_(git),
      mode_(mode),
      mount_(mount),
      ledger_(sandbox.state_folder()) {
  control.handle<ctl::Exec>([this](ctl::Exec request, ControlConnection& caller) {
    Result<int> status = exec(std::move(request), caller);
    // The log gets neither the arguments nor the environment, which may hold secrets.
    spdlog::debug("a command ended: {}", status ? std::to_string(*status) : status.error().message);
    return status;
  });
  control.handle<ctl::Detach>([this](ctl::Detach request, ControlConnection& caller) {
    return detach(std::move(request.spec), caller);
  });
  control.handle<ctl::ListJobs>([this](ctl::ListJobs, ProgressSink&) { return list_jobs(link_); });
  control.handle<ctl::Attach>([this](ctl::Attach request, ControlConnection& caller) {
    return attach(request.job, caller);
  });
  control.handle<ctl::Kill>(
      [this](ctl::Kill request, ControlConnection& caller) { return kill(request.job, caller); });
  for (const JobId job : ledger_.jobs()) watch(job);
}

void CommandRunner::prepare(CommandSpec& spec) {
  sandbox_.mark_used();
  const std::vector<std::string>& common = *sandbox_.settings().environment;
  spec.environment.insert(spec.environment.begin(), common.begin(), common.end());
  mount_.write_back();
}

Result<int> CommandRunner::exec(ctl::Exec request, ControlConnection& caller) {
  const Permit open_link = link_.hold();
  prepare(request.spec);
  const std::vector<std::string> words = request.spec.argv;
  const Clock::duration grace =
      request.grace_ms ? std::chrono::milliseconds(*request.grace_ms) : *sandbox_.settings().grace;

  if (request.spec.terminal && sandbox_.settings().backend->traits.provides_terminals) {
    const auto run = [&](uint64_t connection) -> Result<int> {
      const auto terminal = TRY(sandbox_.backend().open_terminal(request.spec));
      return relay_terminal(commands_, *terminal, connection, grace, caller);
    };
    return run_between_barriers(words, run, grace, caller);
  }

  const std::shared_ptr<RemoteCommand> command =
      TRY(commands_.add({.spec = std::move(request.spec), .wants_output = true, .grace = grace}));
  // It lasts from one attempt to the next, since the command keeps the input that it was given.
  std::optional<CommandRelay> relay;
  const auto run = [&](uint64_t connection) -> Result<int> {
    TRY(command->start(connection));
    if (!relay) relay.emplace(*command, caller, [&] { command->terminate(); });
    Result<int> status = relay->run();
    if (status.code() != kCommandNeverArrived) relay.reset();
    return status;
  };
  Result<int> status = run_between_barriers(words, run, grace, caller);
  relay.reset();
  command->terminate();
  return status;
}

// A start that was lost with its connection is tried again from the first barrier on, since the
// changes that went ahead of it may be lost too.
Result<int> CommandRunner::run_between_barriers(const std::vector<std::string>& words,
                                                const MountMode::RunCommand& run,
                                                Clock::duration grace, ControlConnection& caller) {
  std::optional<int> exit_status;
  uint64_t started_on = 0;
  const auto attempt = [&](uint64_t connection) -> Result<int> {
    TRY(check_caller_waits(caller));
    started_on = connection;
    exit_status = TRY(run(connection));
    return *exit_status;
  };
  git_.before_command(caller);
  Result<int> status = mode_.run_command(words, attempt, caller);
  while (status.code() == kCommandNeverArrived && !exit_status)
    status = mode_.run_command(words, attempt, caller);
  if (status || !exit_status || link_.connection() == started_on) return status;
  return catch_up(*exit_status, grace, caller);
}

// The barrier after an exit, which waits for a lost connection as the command itself would.
Result<int> CommandRunner::catch_up(int status, Clock::duration grace, ControlConnection& caller) {
  for (;;) {
    Status synced = await_connection(Clock::now() + grace, caller);
    if (synced) {
      const uint64_t connection = link_.connection();
      const Result<ctl::SyncResult> result = mode_.sync({}, caller);
      if (result) return status;
      if (result.code() != EINTR && link_.connection() != connection) continue;
      synced = result.error();
    }
    return synced.error().within(
        fmt::format("the command exited with {}, but its changes are not all here yet", status));
  }
}

Status CommandRunner::await_connection(Clock::time_point deadline, ControlConnection& caller) {
  if (link_.connection() != 0) return {};
  (void)caller.send(ctl::ConnectionChanged{.lost = true});
  for (;; std::this_thread::sleep_for(100ms)) {
    TRY(InterruptScope::check());
    const Result<uint64_t> connection = link_.connect();
    if (connection) return caller.send(ctl::ConnectionChanged{.lost = false});
    if (connection.code() != EIO || Clock::now() > deadline) return connection.error();
  }
}

Result<ctl::DetachResult> CommandRunner::detach(CommandSpec spec, ControlConnection& caller) {
  const Permit open_link = link_.hold();
  prepare(spec);
  const bool needs_own_terminal =
      spec.terminal && sandbox_.settings().backend->traits.provides_terminals;
  const JobId id = new_job_id();
  // Before the start, so that no crash leaves a job that `prune` does not know of.
  TRY(ledger_.add(id, spec.argv));
  const auto job =
      commands_.add({.spec = std::move(spec), .job = id, .grace = *sandbox_.settings().grace});
  const auto failed = job ? start_job(**job, caller) : job.error();
  if (failed && !*failed) {
    (*job)->release();
    watch(id);
    return ctl::DetachResult{.job = id};
  }
  // Nobody has learned its id, so it must not run on.
  if (job) (*job)->terminate();
  ledger_.take(id);
  if (!failed) return failed.error();
  const msg::CommandEnded& ended = **failed;
  caller.notice(ended.problem);
  if (needs_own_terminal && ended.status == kCommandFailed)
    caller.notice(
        "this sandbox's terminals end with their connection, so a job cannot have one; leave out "
        "--pty, or give the sandbox a policy that allows /dev/ptmx and /dev/pts");
  return ctl::DetachResult{.status = ended.status};
}

// Returns nothing once the job runs, and otherwise how it failed.
Result<std::optional<msg::CommandEnded>> CommandRunner::start_job(RemoteCommand& job,
                                                                  ControlConnection& caller) {
  const auto attempt = [&]() -> Result<std::optional<msg::CommandEnded>> {
    git_.before_command(caller);
    const uint64_t connection = TRY(mode_.before_job(caller));
    TRY(sandbox_.backend().keep_for_jobs());
    TRY(check_caller_waits(caller));
    TRY(job.start(connection));
    for (;;) {
      const RemoteCommand::Event event = TRY(job.next());
      if (std::holds_alternative<RemoteCommand::Started>(event)) return std::nullopt;
      if (const auto* ended = std::get_if<msg::CommandEnded>(&event)) return *ended;
    }
  };
  for (;;)
    if (auto outcome = attempt(); outcome.code() != kCommandNeverArrived) return outcome;
}

Result<std::shared_ptr<RemoteCommand>> CommandRunner::follow(JobId job, bool wants_output) {
  sandbox_.mark_used();
  TRY(link_.connect());
  return commands_.add(
      {.job = job, .wants_output = wants_output, .grace = *sandbox_.settings().grace});
}

Result<int> CommandRunner::attach(JobId job, ControlConnection& caller) {
  const Permit open_link = link_.hold();
  const std::shared_ptr<RemoteCommand> command = TRY(follow(job, true));
  const Result<int> status = CommandRelay(*command, caller, [&] { command->release(); }).run();
  return finish_job(job, TRY(status), caller);
}

// Once it is asked for, the end reaches the job even if the caller leaves.
Result<int> CommandRunner::kill(JobId job, ControlConnection& caller) {
  const Permit open_link = link_.hold();
  const std::shared_ptr<RemoteCommand> command = TRY(follow(job, false));
  command->terminate();
  return finish_job(job, TRY(await_exit(*command)), caller);
}

Result<int> CommandRunner::finish_job(JobId job, int status, ControlConnection& caller) {
  note_end(job, status);
  return catch_up(status, *sandbox_.settings().grace, caller);
}

// An end that comes while the link rests is heard of on the next connection.
void CommandRunner::watch(JobId job) {
  const auto on_end = [this, job](const msg::CommandEnded& ended) {
    using enum msg::CommandEnded::Outcome;
    if (ended.outcome == kExited) note_end(job, ended.status);
    if (ended.outcome == kLost) note_end(job, std::nullopt);
  };
  (void)commands_.add({.job = job, .on_end = on_end});
}

void CommandRunner::note_end(JobId job, std::optional<int> status) {
  std::optional<std::vector<std::string>> words = ledger_.take(job);
  if (!words) return;
  spdlog::info("job {} {}", format_job_id(job),
               status ? fmt::format("exited with {}", *status) : "is lost");
  mode_.job_ended(std::move(*words), status);
}

}  // namespace hermitfs
