// `recreate` and `prune`.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/text.h"
#include "commands.h"
#include "console.h"
#include "sandbox/locks.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/removal.h"
#include "sandbox/running_jobs.h"
#include "sandbox/saved_work.h"
#include "sandbox_report.h"

namespace hermitfs {
namespace {

// Removes sandboxes one by one, and goes on after a failure.
class RemovingCommand : public Command {
 protected:
  void declare_common(Arguments& arguments) {
    arguments.flag("--discard", options_.discard, "Do not save the sandbox's work first");
    arguments.flag("--json", json_, "Print JSON");
  }

  void remove(Registry& registry, const std::string& source, const std::string& reason) {
    using enum Removal::Outcome;
    std::fflush(stdout);  // so that a log of both streams keeps the order
    const Result<Removal> removal = remove_sandbox(registry, source, options_);
    if (!removal) {
      failed_ = true;
      print_error(removal.error().message);
      note(source, "failed", reason)["error"] = removal.error().message;
    } else if (removal->outcome == kRemoved) {
      say("Removed", source, reason);
      report_kept(*removal, note(source, "removed", reason));
    } else if (removal->outcome == kForgotten) {
      say("Forgot", source, options_.forget ? "" : "hermitfs did not make it, so its files stay");
      report_kept(*removal, note(source, "forgotten", reason));
    }
  }

  void announce(const std::string& source, const std::string& reason) {
    say("Would prune", source, reason);
    note(source, "due", reason);
  }

  // True, having said why, if a job runs there or may do so.
  bool keep_for_jobs(const SandboxRecord& record) {
    const auto jobs = RunningJobs::find(record, options_.reach_with);
    if (jobs && (*jobs)->empty()) return false;
    const std::string reason =
        jobs ? "it is running " + (*jobs)->describe()
             : fmt::format("it may be running a job, and cannot be asked ({})",
                           jobs.error().message);
    say("Kept", record.source, reason);
    note(record.source, "kept", reason);
    return true;
  }

  void prune_history(const NamedHistory& history, bool dry_run) {
    const Status removed = dry_run ? Status() : remove_kept_history(history);
    const char* outcome = dry_run ? "due" : removed ? "removed" : "failed";
    histories_.push_back({{"source", printable(history.source)},
                          {"id", printable(history.id)},
                          {"outcome", outcome}});
    if (removed)
      return say(dry_run ? "Would prune the history of" : "Removed the history of", history.source,
                 fmt::format("its sandbox ended over {} days ago", kHistoryRetention.count()));
    failed_ = true;
    print_error(removed.error().message);
  }

  // For a sandbox that is off the record, and whose next mount would have been restored.
  void report_afresh(const std::string& source) {
    const std::string reason = "it is gone already, and its next mount starts afresh";
    say("Forgot", source, reason);
    note(source, "forgotten", reason);
  }

  int finish() {
    if (json_)
      print_report({{"sandboxes", results_}, {"histories", histories_}});
    else if (results_.empty() && histories_.empty())
      fmt::print("Nothing to remove.\n");
    return failed_ ? kExitFailure : 0;
  }

  RemovalOptions& options() { return options_; }

 private:
  void say(std::string_view verb, const std::string& source, const std::string& reason) const {
    if (!json_)
      fmt::print("{} {}{}{}\n", verb, printable(source), reason.empty() ? "" : ": ", reason);
  }

  void report_kept(const Removal& removal, nlohmann::ordered_json& result) const {
    result["saved_work"] = text_or_null(removal.saved);
    result["kept_undo"] = text_or_null(removal.kept.undo);
    result["history"] = text_or_null(removal.kept.history ? removal.kept.history->id : "");
    if (json_) return;
    if (!removal.saved.empty()) fmt::print("Its work is saved in {}\n", printable(removal.saved));
    for (const std::string& sentence : removal.kept.explain()) fmt::print("{}\n", sentence);
  }

  nlohmann::ordered_json& note(const std::string& source, const char* outcome,
                               const std::string& reason) {
    results_.push_back({{"source", printable(source)},
                        {"outcome", outcome},
                        {"reason", text_or_null(reason)},
                        {"saved_work", nullptr},
                        {"kept_undo", nullptr},
                        {"history", nullptr},
                        {"error", nullptr}});
    return results_.back();
  }

  Console console_;
  RemovalOptions options_{.notify = [this](const std::string& text) { console_.notice(text); }};
  nlohmann::ordered_json results_ = nlohmann::ordered_json::array();
  nlohmann::ordered_json histories_ = nlohmann::ordered_json::array();
  bool json_ = false;
  bool failed_ = false;
};

class RecreateCommand final : public RemovingCommand {
 public:
  void declare(Arguments& arguments) override {
    arguments.flag("--all", all_, "Every sandbox on record");
    arguments.flag("--force", force_, "Do not ask first, and end the jobs that run there");
    arguments.flag("--forget", options().forget,
                   "Only drop the record, and leave the sandbox as it is");
    declare_common(arguments);
    source_.declare(arguments, "The sandbox, as for mount");
  }

  Result<int> run() override {
    if (all_ == source_.given()) return usage_error("give either a SOURCE or --all");
    if (options().forget && options().discard)
      return usage_error("--forget leaves the sandbox as it is, so it cannot go with --discard");
    Registry registry = TRY(Registry::open());
    options().end_jobs = force_;
    options().starts_afresh = true;
    const std::vector<std::string> sources = TRY(choose(registry));
    if (!sources.empty() && !confirm(sources)) return Error{ECANCELED, "nothing was removed"};
    for (const std::string& source : sources) remove(registry, source, "");
    return finish();
  }

 private:
  Result<std::vector<std::string>> choose(Registry& registry) {
    std::vector<std::string> sources;
    if (all_) {
      for (const SandboxRecord& record : TRY(registry.all())) sources.push_back(record.source);
      return sources;
    }
    options().reach_with = TRY(source_.resolve());
    sources.push_back(options().reach_with.source());
    if (TRY(registry.find(sources.front()))) return sources;
    if (TRY(cancel_succession(sources.front()))) {
      report_afresh(sources.front());
      return std::vector<std::string>();
    }
    return Error{ENOENT, printable(sources.front()) + " is not on record; see `hermitfs list`"};
  }

  bool confirm(const std::vector<std::string>& sources) {
    if (force_ || ::isatty(STDIN_FILENO) == 0) return true;
    if (options().forget)
      return ask_yes_or_no(
          fmt::format("Forget {}, which may go on running?", fmt::join(sources, ", ")));
    return ask_yes_or_no(
        fmt::format("Remove {}, {}?", fmt::join(sources, ", "),
                    options().discard ? "without saving any work" : "after saving the work there"));
  }

  SourceArguments source_;
  bool all_ = false;
  bool force_ = false;
};

// Empty if it is to stay.
Result<std::string> why_prune(const SandboxRecord& record, const Notify& notify) {
  const auto reason = prune_reason(record, TRY(recorded_settings(record)), wall_time_now());
  if (!reason) return std::string();
  TRY(await_ending_mounts(record, notify));
  return TRY(mountpoints_of(record)).empty() ? *reason : std::string();
}

class PruneCommand final : public RemovingCommand {
 public:
  void declare(Arguments& arguments) override {
    arguments.flag("--dry-run", dry_run_, "Only say what would go");
    declare_common(arguments);
  }

  Result<int> run() override {
    Registry registry = TRY(Registry::open());
    options().still_wanted = [this](const SandboxRecord& record) {
      const Result<std::string> reason = why_prune(record, options().notify);
      return reason && !reason->empty() && !keep_for_jobs(record);
    };
    for (const SandboxRecord& record : TRY(registry.all())) {
      const std::string reason = TRY(why_prune(record, options().notify));
      if (reason.empty()) continue;
      if (!dry_run_)
        remove(registry, record.source, reason);
      else if (!keep_for_jobs(record))
        announce(record.source, reason);
    }
    for (const NamedHistory& history : TRY(list_kept_histories()))
      if (wall_time_now() > history.kept_until()) prune_history(history, dry_run_);
    return finish();
  }

 private:
  bool dry_run_ = false;
};

}  // namespace

std::unique_ptr<Command> make_recreate_command() { return std::make_unique<RecreateCommand>(); }
std::unique_ptr<Command> make_prune_command() { return std::make_unique<PruneCommand>(); }

}  // namespace hermitfs
