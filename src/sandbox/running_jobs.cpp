#include "sandbox/running_jobs.h"

#include <fmt/format.h>

#include "base/interrupt.h"
#include "exec/jobs.h"
#include "sandbox/job_ledger.h"
#include "sandbox/recorded_settings.h"

namespace hermitfs {
namespace {

constexpr auto kTimeToReachJobs = 15s;

}  // namespace

Result<std::unique_ptr<RunningJobs>> RunningJobs::find(const SandboxRecord& record,
                                                       const Settings& reach_with) {
  std::unique_ptr<RunningJobs> found(new RunningJobs);
  if (record.removing() || JobLedger(TRY(record.state_path())).jobs().empty()) return found;
  found->backend_ = Backend::create(TRY(settings_to_reach(record, reach_with)));
  const Result<Backend::MachineState> state = found->backend_->lookup(record);
  if (state.code() == kMachineGone) return found;
  if (TRY(state) == Backend::MachineState::kStopped) return found;

  found->link_ = std::make_unique<Link>(found->backend_->link_options(record, "jobs"));
  found->commands_ = std::make_unique<Commands>(*found->link_);
  TRY(found->link_->open());
  found->jobs_ = TRY(list_jobs(*found->link_));
  std::erase_if(found->jobs_,
                [](const JobInfo& job) { return job.state != JobInfo::State::kRunning; });
  return found;
}

RunningJobs::~RunningJobs() {
  if (link_) link_->close();
}

std::string RunningJobs::describe() const {
  const JobInfo& first = jobs_.front();
  return fmt::format("job {} ({}){}", format_job_id(first.id), describe_command(first.command),
                     jobs_.size() > 1 ? fmt::format(" and {} more", jobs_.size() - 1) : "");
}

Status RunningJobs::end() {
  TRY(link_->connect());
  std::vector<std::shared_ptr<RemoteCommand>> ending;
  for (const JobInfo& job : jobs_) {
    ending.push_back(TRY(commands_->add({.job = job.id, .grace = kTimeToReachJobs})));
    ending.back()->terminate();
  }
  const auto deadline = Clock::now() + 2 * kTimeToReachJobs;
  const InterruptScope scope([&] { return Clock::now() > deadline; });
  for (const auto& command : ending) TRY(await_exit(*command));
  return {};
}

}  // namespace hermitfs
