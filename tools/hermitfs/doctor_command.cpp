// `doctor`. It allocates nothing and wakes no machine.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "backends/agent_binaries.h"
#include "backends/backend.h"
#include "backends/recorded_settings.h"
#include "base/text.h"
#include "base/xdg.h"
#include "commands.h"
#include "daemon/preflight.h"
#include "sandbox_report.h"

namespace hermitfs {
namespace {

Result<std::string> examine_fuse() {
  TRY(check_fuse());
  return std::string("/dev/fuse and fusermount3 are usable");
}

Result<std::string> examine_state() {
  TRY(cache_home());
  const size_t count = TRY(TRY(Registry::open()).all()).size();
  return fmt::format("{} ({} on record)", printable(TRY(state_home())), count);
}

Result<std::string> examine_agents() {
  std::vector<std::string> cpus;
  for (const AgentBinary& agent : TRY(find_agent_binaries())) cpus.push_back(agent.cpu);
  return fmt::format("{}", fmt::join(cpus, ", "));
}

Result<std::string> examine_sandbox(Backend& backend, const Settings& settings,
                                    const std::optional<SandboxRecord>& record) {
  const BackendKind kind = *settings.backend;
  if (record && record->removing())
    return Error{EBUSY, "its removal is unfinished; run " + recreate_command(record->source)};
  if (!record && kind == BackendKind::kCrabbox) return std::string("no lease yet");
  const Status found = backend.look(record ? *record : TRY(new_record(settings)));
  if (found.code() == kMachineGone)
    return record ? found.error().message + "; the next mount starts afresh" : "not made yet";
  TRY(found);
  return std::string(kind == BackendKind::kSsh ? "the agent runs there" : "it exists");
}

class DoctorCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    source_.declare(arguments, "A sandbox to check too, as for mount");
    arguments.flag("--json", json_, "Print JSON");
  }

  Result<int> run() override {
    const Settings settings = TRY(source_.resolve());
    note("fuse", examine_fuse());
    const bool has_state = note("state", examine_state());
    note("agents", examine_agents());
    if (!source_.given())
      survey_backends();
    else if (has_state)
      TRY(examine_source(settings));
    print();
    return failed_ ? kExitFailure : 0;
  }

 private:
  struct Check {
    std::string name;
    std::string verdict;
    std::string detail;
  };

  bool note(std::string_view name, const Result<std::string>& outcome, bool needed = true) {
    const char* verdict = outcome ? "ok" : needed ? "failed" : "unavailable";
    checks_.push_back({std::string(name), verdict, outcome ? *outcome : outcome.error().message});
    failed_ |= !outcome && needed;
    return static_cast<bool>(outcome);
  }

  // Nobody needs them all.
  void survey_backends() {
    using enum BackendKind;
    for (const BackendKind kind : {kLocal, kSsh, kOpenShell, kCrabbox}) {
      Settings settings;
      settings.backend.value = kind;
      settings.crabbox.repository.value = "/";
      note(name_of(kind), Backend::create(settings)->check(), false);
    }
  }

  Status examine_source(Settings asked) {
    const std::optional<SandboxRecord> record = TRY(TRY(Registry::open()).find(asked.source()));
    // Only a mount must ask for mirror mode each time.
    if (record && !asked.mode.given() && asked.workspace->empty()) {
      const Settings recorded = TRY(recorded_settings(*record));
      asked.mode = recorded.mode;
      asked.workspace = recorded.workspace;
    }
    const MergedSettings merged =
        record ? TRY(merge_with_record(asked, *record)) : MergedSettings{asked};
    if (!merged.conflict.empty()) note("settings", Error{EEXIST, merged.conflict});
    const std::unique_ptr<Backend> backend = Backend::create(merged.settings);
    if (note(name_of(*asked.backend), backend->check()))
      note("sandbox", examine_sandbox(*backend, merged.settings, record));
    return {};
  }

  void print() const {
    nlohmann::ordered_json entries;
    std::vector<std::vector<std::string>> rows;
    for (const auto& [name, verdict, detail] : checks_) {
      entries.push_back({{"name", name}, {"verdict", verdict}, {"detail", detail}});
      rows.push_back({name, verdict == "failed" ? "FAILED" : verdict, printable(detail)});
    }
    if (json_)
      print_report({{"ok", !failed_}, {"checks", entries}});
    else
      print_table(rows);
  }

  SourceArguments source_;
  std::vector<Check> checks_;
  bool json_ = false;
  bool failed_ = false;
};

}  // namespace

std::unique_ptr<Command> make_doctor_command() { return std::make_unique<DoctorCommand>(); }

}  // namespace hermitfs
