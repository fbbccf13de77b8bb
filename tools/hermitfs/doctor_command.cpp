// `doctor`. Without --fix or --live it repairs nothing, allocates nothing and wakes no machine.

#include <fmt/format.h>

#include <csignal>
#include <regex>

#include "backends/backend.h"
#include "backends/crabbox_install.h"
#include "backends/crabbox_program.h"
#include "backends/folder_probe.h"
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
#include "transport/agent_binaries.h"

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
Result<std::string> examine_folder(Backend& backend, const Settings& settings,
                                   const SandboxRecord& record) {
  const std::string folder = printable(*settings.remote_dir);
  const std::optional<FileId> found =
      TRY(FolderProbe(backend, record, *settings.remote_dir).look());
  if (found && record.was_served() && *found != record.root_id)
    return fmt::format("the agent runs there; {} was replaced since the last mount", folder);
  if (found) return fmt::format("the agent runs there, and {} exists", folder);

  const bool needs_workspace =
      *settings.backend == BackendKind::kSsh && settings.workspace->empty();
  if (!*settings.attach_only && !needs_workspace && !record.was_served())
    return fmt::format("the agent runs there; the first mount makes {}", folder);
  const char* advice = "the next mount makes it afresh";
  if (needs_workspace) advice = "check the path, or give --workspace DIR to create it";
  if (*settings.attach_only) advice = "check the path, or wait for its maker to create it";
  return Error{ENOENT, fmt::format("{} has no folder {}{}; {}", printable(record.source), folder,
                                   record.was_served() ? " any more" : "", advice)};
}

Result<std::string> examine_sandbox(Backend& backend, const Settings& settings,
                                    const std::optional<SandboxRecord>& recorded) {
  const BackendKind kind = *settings.backend;
  if (recorded && recorded->removing())
    return Error{EBUSY, "its removal is unfinished; run " + recreate_command(recorded->source)};
  if (!recorded && kind == BackendKind::kCrabbox && !*settings.attach_only)
    return std::string("no lease yet");
  const SandboxRecord record = recorded ? *recorded : TRY(new_record(settings));
  if (kind == BackendKind::kSsh) return examine_folder(backend, settings, record);

  const Result<bool> running = backend.is_running(record);
  if (running.code() == kMachineGone && !*settings.attach_only)
    return recorded ? running.error().message + "; the next mount starts afresh" : "not made yet";
  if (!running) return running.error();
  if (!*running) return std::string("it exists but is not running, so its folder was not checked");
  if (kind == BackendKind::kLocal) return std::string("it exists");
  return examine_folder(backend, settings, record);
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

class DoctorCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.flag("--live", live_, "Try every feature in a throwaway sandbox like SOURCE");
    arguments.flag("--force", force_, "Do not ask before --live");
    arguments.flag("--fix", fix_, "Download Crabbox, if it is missing or too old");
    arguments.option("--crabbox-url", "URL", crabbox_url_,
                     "For --fix: another HTTPS address of the release");
    arguments.option("--crabbox-sha256", "DIGEST", crabbox_sha256_,
                     "For --fix: the SHA-256 of another release at that address");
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
    if (fix_) report_.add("fix", provide_crabbox(*merged.settings.crabbox.binary));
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
    if (fix_ && source_.given() && *asked.backend != BackendKind::kCrabbox)
      return usage_error("--fix only installs Crabbox, which this SOURCE does not use");
    if (crabbox_url_ && !fix_) return usage_error("--crabbox-url needs --fix");
    if (crabbox_sha256_ && !crabbox_url_)
      return usage_error("--crabbox-sha256 needs --crabbox-url");
    if (crabbox_sha256_ && !std::regex_match(*crabbox_sha256_, std::regex("[[:xdigit:]]{64}")))
      return usage_error("--crabbox-sha256 takes 64 hexadecimal digits");
    return {};
  }

  Result<std::string> provide_crabbox(const std::string& binary) {
    const Result<std::string> found = find_crabbox(binary);
    const Result<std::string> version = found ? check_crabbox_version(*found) : found;
    if (version) return fmt::format("{} is version {}; nothing to do", printable(*found), *version);
    // An installed copy would not be used in place of a program that the user named.
    if (!binary.empty() && !found) return found;
    if (!binary.empty())
      return Error{version.code(), version.error().message + "; " + crabbox_upgrade_advice(binary)};

    CrabboxRelease release = pinned_crabbox_release();
    if (crabbox_url_) release.url = *crabbox_url_;
    if (crabbox_sha256_) release.sha256 = to_lower(*crabbox_sha256_);
    const std::string program = TRY(install_crabbox(release, [this](uint64_t done, uint64_t total) {
      console_.progress({.label = "Downloading Crabbox", .done = done, .total = total});
    }));
    return fmt::format("installed Crabbox {} as {}", TRY(check_crabbox_version(program)),
                       printable(program));
  }

  // Nobody needs them all.
  void survey_backends() {
    using enum BackendKind;
    for (const BackendKind kind : {kLocal, kSsh, kOpenShell, kCrabbox}) {
      Settings settings;
      settings.backend.value = kind;
      settings.crabbox.repository.value = "/";
      report_.add(name_of(kind), Backend::create(settings)->check(), false);
    }
  }

  Status examine_source(const MergedSettings& merged, const std::optional<SandboxRecord>& record,
                        bool can_mount) {
    const Settings& settings = merged.settings;
    if (!merged.conflict.empty() && !live_) report_.add("settings", Error{EEXIST, merged.conflict});
    const std::unique_ptr<Backend> backend = Backend::create(settings);
    if (!report_.add(name_of(*settings.backend), backend->check())) return {};
    if (!live_) {
      report_.add("sandbox", examine_sandbox(*backend, settings, record));
    } else if (can_mount) {
      // From here on a signal must not end us, or the throwaway sandbox would stay behind.
      const SignalQueue signals = TRY(SignalQueue::open({SIGINT, SIGTERM, SIGHUP}));
      run_live_trial(
          settings, [&signals] { return signals.pending(); }, console_, report_);
    }
    return {};
  }

  SourceArguments source_;
  std::optional<std::string> crabbox_url_;
  std::optional<std::string> crabbox_sha256_;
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
