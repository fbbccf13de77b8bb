// `jobs`, `attach` and `kill`.

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "commands.h"
#include "console.h"
#include "daemon/mount_client.h"
#include "exec/jobs.h"
#include "exec_client.h"
#include "sandbox_report.h"

namespace hermitfs {
namespace {

using JobState = JobInfo::State;

std::string format_job_time(int64_t ns) {
  return format_time(time_from_seconds(ns / 1'000'000'000));
}

std::string describe_job_state(const JobInfo& job) {
  if (job.state == JobState::kExited) return fmt::format("exited with {}", job.status);
  return job.state == JobState::kRunning ? "running" : "lost";
}

nlohmann::ordered_json job_as_json(const JobInfo& job) {
  using Json = nlohmann::ordered_json;
  const bool exited = job.state == JobState::kExited;
  Json words = Json::array();
  for (const std::string& word : job.command) words.push_back(printable(word));
  return {{"id", format_job_id(job.id)},
          {"state", exited ? "exited" : describe_job_state(job)},
          {"status", exited ? Json(job.status) : Json()},
          {"command", std::move(words)},
          {"folder", job.folder.is_root() ? "." : printable(job.folder.str())},
          {"terminal", job.terminal},
          {"started", format_job_time(job.started_ns)},
          {"ended", exited ? Json(format_job_time(job.ended_ns)) : Json()}};
}

class JobsCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.folder_operand(folder_);
    arguments.flag("--json", json_, "Print JSON");
  }

  Result<int> run() override {
    Console console;
    const MountClient mount = TRY(find_mount(folder_));
    const std::vector<JobInfo> jobs = TRY(mount.call(ctl::ListJobs{}, console));
    if (json_) {
      nlohmann::ordered_json list = nlohmann::ordered_json::array();
      for (const JobInfo& job : jobs) list.push_back(job_as_json(job));
      print_report({{"jobs", std::move(list)}});
    } else if (jobs.empty()) {
      fmt::print("No jobs. `hermitfs exec --detach` starts one.\n");
    } else {
      std::vector<std::vector<std::string>> rows{{"JOB", "STATE", "STARTED", "COMMAND"}};
      for (const JobInfo& job : jobs)
        rows.push_back({format_job_id(job.id), describe_job_state(job),
                        format_job_time(job.started_ns), describe_command(job.command)});
      print_table(rows);
    }
    return 0;
  }

 private:
  std::string folder_;
  bool json_ = false;
};

// A command that takes [DIR] JOB.
class OneJobCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.operand("DIR", first_, "A folder inside a mount (default: the current one)");
    arguments.operand("JOB", second_, "The id that `exec --detach` printed");
  }

  Result<int> run() final {
    if (!first_) return usage_error("JOB is required; `hermitfs jobs` lists them");
    const std::string& text = second_ ? *second_ : *first_;
    const std::optional<JobId> id = parse_job_id(text);
    if (!id)
      return usage_error(fmt::format(
          "'{}' is not a job's id, which is eight hexadecimal digits; `hermitfs jobs` lists them",
          text));
    const MountClient mount = TRY(find_mount(second_ ? *first_ : "."));
    const std::vector<JobInfo> jobs = TRY(mount.call(ctl::ListJobs{}, console_));
    const auto job = std::ranges::find(jobs, *id, &JobInfo::id);
    if (job == jobs.end())
      return Error{ESRCH,
                   fmt::format("this sandbox has no job {}; `hermitfs jobs` lists them", text)};
    return act_on(mount, *job);
  }

 protected:
  Console& console() { return console_; }

 private:
  virtual Result<int> act_on(const MountClient& mount, const JobInfo& job) = 0;

  // With one operand, it is the job.
  std::optional<std::string> first_;
  std::optional<std::string> second_;
  Console console_;
};

class AttachCommand final : public OneJobCommand {
 public:
  // Any other status could be mistaken for the job's own.
  int failure_status() const override { return kCommandFailed; }
  int usage_status() const override { return kCommandFailed; }

 private:
  Result<int> act_on(const MountClient& mount, const JobInfo& job) override {
    return run_attach_client(*TRY(mount.connect()), job);
  }
};

class KillCommand final : public OneJobCommand {
  Result<int> act_on(const MountClient& mount, const JobInfo& job) override {
    if (job.state == JobState::kRunning)
      TRY(mount.call(ctl::Kill{job.id}, console()));
    else
      console().notice(fmt::format("job {} is not running: it {}{}", format_job_id(job.id),
                                   job.state == JobState::kLost ? "is " : "",
                                   describe_job_state(job)));
    return 0;
  }
};

}  // namespace

std::unique_ptr<Command> make_jobs_command() { return std::make_unique<JobsCommand>(); }
std::unique_ptr<Command> make_attach_command() { return std::make_unique<AttachCommand>(); }
std::unique_ptr<Command> make_kill_command() { return std::make_unique<KillCommand>(); }

}  // namespace hermitfs
