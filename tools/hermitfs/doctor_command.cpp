// `doctor`. Without --fix or --live it repairs nothing, allocates nothing and wakes no machine.

#include <fmt/format.h>

#include <csignal>
#include <regex>

#include "backends/backend.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "base/xdg.h"
#include "commands.h"
#include "console.h"
#include "daemon/preflight.h"
#include "daemon/signals.h"
#include "doctor_report.h"
#include "live_trial.h"
#include "sandbox/recorded_settings.h"
#include "sandbox_report.h"
#include "state_checks.h"
#include "transport/bootstrap.h"

namespace hermitfs {
namespace {

Result<std::string> examine_fuse() {
  TRY(check_fuse());
  return std::string("/dev/fuse and fusermount3 are usable");
}

Result<std::string> examine_agents() {
  std::vector<std::string> cpus;
  for (const AgentBinary& agent : TRY(find_agent_binaries())) cpus.push_back(agent.cpu);
  return fmt::format("{}", fmt::join(cpus, ", "));
}

// A missing folder is in order only if it was never there, and a mount would make it.
Result<std::string> examine_folder(Backend& backend, const SandboxRecord& record) {
  const Settings& settings = backend.settings();
  FolderProbe probe(backend, record, *settings.remote_dir);
  const std::optional<FileId> found = TRY(probe.folder_id());
  TRY(backend.set_home(probe.home()));
  const std::string folder =
      printable(*settings.remote_dir == "." ? probe.home() : *settings.remote_dir);
  if (found && record.was_served() && *found != record.root_id)
    return fmt::format("the agent runs there; {} was replaced since the last mount", folder);
  if (found) return fmt::format("the agent runs there, and {} exists", folder);

  if (const std::string advice = backend.denied_folder_advice(probe.home());
      !advice.empty() && !*settings.attach_only)
    return Error{EACCES, fmt::format("{} has no folder {}, and a mount can make it only if the "
                                     "sandbox's policy allows that. {}",
                                     printable(record.source), folder, advice)};
  const bool needs_workspace =
      settings.backend->traits.shares_machine() && settings.workspace->empty();
  if (!*settings.attach_only && !needs_workspace && !record.was_served())
    return fmt::format("the agent runs there; the first mount makes {}", folder);
  const char* advice = "the next mount makes it afresh";
  if (needs_workspace) advice = "check the path, or give --workspace DIR to create it";
  if (*settings.attach_only) advice = "check the path, or wait for its maker to create it";
  return Error{ENOENT, fmt::format("{} has no folder {}{}; {}", printable(record.source), folder,
                                   record.was_served() ? " any more" : "", advice)};
}

Result<std::string> examine_sandbox(Backend& backend,
                                    const std::optional<SandboxRecord>& recorded) {
  const Settings& settings = backend.settings();
  if (recorded && recorded->removing())
    return Error{EBUSY, "its removal is unfinished; run " + recreate_command(recorded->source)};
  if (!recorded && !settings.backend->lease_id_prefix.empty() && !*settings.attach_only)
    return std::string("no lease yet");
  const SandboxRecord record = recorded ? *recorded : TRY(new_record(settings));
  if (settings.backend->traits.shares_machine()) return examine_folder(backend, record);

  const Result<Backend::MachineState> state = backend.lookup(record);
  if (state.code() == kMachineGone && !*settings.attach_only)
    return recorded ? state.error().message + "; the next mount starts afresh" : "not made yet";
  if (!state) return state.error();
  if (*state == Backend::MachineState::kStopped)
    return std::string("it exists but is not running, so its folder was not checked");
  if (!TRY(backend.host_folder()).empty()) return std::string("it exists");
  return examine_folder(backend, record);
}

// What a mount that asks for `asked` would get.
Result<MergedSettings> settings_to_examine(Settings asked,
                                           const std::optional<SandboxRecord>& record) {
  if (!record) return MergedSettings{asked};
  // Only a mount must ask for mirror mode each time.
  if (!asked.mode.given() && asked.workspace->empty()) {
    const Settings recorded = TRY(recorded_settings(*record));
    asked.mode = recorded.mode;
    asked.workspace = recorded.workspace;
  }
  return merge_with_record(asked, *record);
}

// --fix for one backend whose program can be downloaded.
struct Installation {
  const BackendDescriptor* backend;
  InstallRequest request;

  std::string flag(std::string_view suffix) const {
    return fmt::format("--{}-{}", backend->scheme, suffix);
  }

  Status check_usage(bool fix) const {
    if (request.url && !fix) return usage_error(flag("url") + " needs --fix");
    if (request.sha256 && !request.url)
      return usage_error(flag("sha256") + " needs " + flag("url"));
    if (request.sha256 && !std::regex_match(*request.sha256, std::regex("[[:xdigit:]]{64}")))
      return usage_error(flag("sha256") + " takes 64 hexadecimal digits");
    return {};
  }
};

class DoctorCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.flag("--live", live_, "Try every feature in a throwaway sandbox like SOURCE");
    arguments.flag("--force", force_, "Do not ask before --live");
    for (const BackendDescriptor& backend : backend_descriptors())
      if (backend.install) installations_.push_back({&backend});
    arguments.flag("--fix", fix_, "Download " + installable() + ", if it is missing or too old");
    for (Installation& each : installations_) {
      arguments.option(each.flag("url"), "URL", each.request.url,
                       "For --fix: another HTTPS address of the release");
      arguments.option(each.flag("sha256"), "DIGEST", each.request.sha256,
                       "For --fix: the SHA-256 of another release at that address");
    }
    arguments.flag("--json", json_, "Print JSON");
    source_.declare(arguments, "A sandbox to check too, as for mount");
  }

  Result<int> run() override {
    const Settings asked = TRY(source_.resolve());
    TRY(check_usage(asked));
    if (live_ && !force_ && !ask_yes_or_no(live_trial_question(asked)))
      return Error{ECANCELED, "nothing was tried"};

    const bool has_fuse = report_.add("fuse", examine_fuse());
    const Result<std::vector<SandboxRecord>> records = examine_registry(report_);
    const bool has_agents = report_.add("agents", examine_agents());
    std::optional<SandboxRecord> record;
    for (const SandboxRecord& each : records ? *records : std::vector<SandboxRecord>()) {
      if (source_.given() && each.source != asked.source()) continue;
      examine_sandbox_state(each, report_);
      if (source_.given()) record = each;
    }

    const MergedSettings merged = TRY(settings_to_examine(asked, record));
    if (fix_) install_programs(merged.settings);
    if (!source_.given())
      survey_backends();
    else if (records)
      TRY(examine_source(merged, record, has_fuse && has_agents));
    console_.clear_bar();
    report_.print(json_);
    return report_.failed() ? kExitFailure : 0;
  }

 private:
  Status check_usage(const Settings& asked) const {
    if (live_ && !source_.given()) return usage_error("--live needs a SOURCE");
    if (live_ && !force_ && ::isatty(STDIN_FILENO) == 0)
      return usage_error("--live makes a sandbox, and there is no terminal to ask on; add --force");
    if (fix_ && source_.given() && !asked.backend->install)
      return usage_error("--fix only installs " + installable() +
                         ", which this SOURCE does not use");
    for (const Installation& each : installations_) TRY(each.check_usage(fix_));
    return {};
  }

  std::string installable() const {
    std::string names;
    for (const Installation& each : installations_)
      names += fmt::format("{}{}", names.empty() ? "" : " or ", each.backend->installable);
    return names;
  }

  void install_programs(const Settings& settings) {
    for (Installation& each : installations_) {
      if (source_.given() && each.backend != settings.backend) continue;
      const std::string label = fmt::format("Downloading {}", each.backend->installable);
      each.request.progress = [this, label](uint64_t done, uint64_t total) {
        console_.progress({.label = label, .done = done, .total = total});
      };
      report_.add("fix", each.backend->install(settings, each.request));
    }
  }

  // Nobody needs every backend, so one that is missing is no failure.
  void survey_backends() {
    for (const BackendDescriptor& backend : backend_descriptors())
      report_.add(backend.scheme, Backend::create({.backend = &backend})->check(), false);
  }

  Status examine_source(const MergedSettings& merged, const std::optional<SandboxRecord>& record,
                        bool can_mount) {
    const Settings& settings = merged.settings;
    if (!merged.conflict.empty() && !live_) report_.add("settings", Error{EEXIST, merged.conflict});
    const std::unique_ptr<Backend> backend = Backend::create(settings);
    if (!report_.add(settings.backend->scheme, backend->check())) return {};
    if (!live_) {
      report_.add("sandbox", examine_sandbox(*backend, record));
    } else if (can_mount) {
      // From here on a signal must not end us, or the throwaway sandbox would stay behind.
      const SignalQueue signals = TRY(SignalQueue::open({SIGINT, SIGTERM, SIGHUP}));
      run_live_trial(
          settings, [&signals] { return signals.pending(); }, console_, report_);
    }
    return {};
  }

  SourceArguments source_;
  std::vector<Installation> installations_;
  bool live_ = false;
  bool force_ = false;
  bool fix_ = false;
  bool json_ = false;
  Console console_;
  DoctorReport report_;
};

}  // namespace

std::unique_ptr<Command> make_doctor_command() { return std::make_unique<DoctorCommand>(); }

}  // namespace hermitfs
