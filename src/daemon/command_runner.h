#pragma once

#include <functional>

#include "daemon/control_server.h"
#include "daemon/mount_mode.h"
#include "exec/commands.h"
#include "git/bridge.h"
#include "sandbox/job_ledger.h"

namespace hermitfs {

// A mount's commands and jobs: `exec`, `jobs`, `attach` and `kill`. Close the link and stop the
// control server before destroying it.
class CommandRunner {
 public:
  // It handles its requests on `control`, and watches the jobs that earlier mounts left running.
  CommandRunner(Sandbox& sandbox, Link& link, Commands& commands, git::Bridge& git, MountMode& mode,
                Mount& mount, ControlServer& control);

 private:
  Result<int> exec(ctl::Exec request, ControlConnection& caller);
  Result<ctl::DetachResult> detach(CommandSpec spec, ControlConnection& caller);
  Result<int> attach(JobId job, ControlConnection& caller);
  Result<int> kill(JobId job, ControlConnection& caller);

  void prepare(CommandSpec& spec);
  Result<int> run_between_barriers(const std::vector<std::string>& words,
                                   const MountMode::RunCommand& run, Clock::duration grace,
                                   ControlConnection& caller);
  Result<std::optional<msg::CommandEnded>> start_job(RemoteCommand& job, ControlConnection& caller);
  Result<std::shared_ptr<RemoteCommand>> follow(JobId job, bool wants_output);
  Result<int> finish_job(JobId job, int status, ControlConnection& caller);
  Result<int> catch_up(int status, Clock::duration grace, ControlConnection& caller);
  Status await_connection(Clock::time_point deadline, ControlConnection& caller);

  void watch(JobId job);
  void note_end(JobId job, std::optional<int> status);

  Sandbox& sandbox_;
  Link& link_;
  Commands& commands_;
  git::Bridge& git_;
  MountMode& mode_;
  Mount& mount_;
  const JobLedger ledger_;
};

}  // namespace hermitfs
