// `log` and `diff`. They read the history themselves, so they need no mount.

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/text.h"
#include "commands.h"
#include "console.h"
#include "history/pull.h"
#include "history_choice.h"
#include "pager.h"
#include "path_arguments.h"
#include "policy/workspace_rules.h"
#include "sandbox_report.h"
#include "wire/control_messages.h"

namespace hermitfs {
namespace {

class ReviewCommand : public Command {
 protected:
  Status open_history(const std::string& command) {
    TRY(where_.check_folder(command));
    const Result<MountClient> client = choice_.find_mount(where_.folder());
    std::string folder;
    if (client) {
      folder_ = client->folder;
      const Result<std::string> found =
          client->call(ctl::FindHistory{.is_for_reading = true}, console_);
      if (!found && found.code() != ENOTCONN) return found.error();
      folder = found ? *found : TRY(choice_.choose(client->mount.mountpoint)).history_folder;
    } else {
      if (client.code() != ENOENT) return client.error();
      const HistoryLocation location = TRY(choice_.choose_for_folder(where_.folder()));
      folder = location.history_folder;
      folder_ = location.folder;
    }
    Result<std::unique_ptr<history::History>> opened = history::History::open(folder);
    if (opened.code() == ENOENT) return no_workspace();
    history_ = TRY(std::move(opened));
    return {};
  }

  static Error no_workspace() {
    return {ENOENT, "nothing is recorded, since the sandbox was mounted without --workspace"};
  }

  // A reader that has left, as `head` does, gets no message.
  Result<int> status_after(const Status& written, int status) const {
    if (written.code() == EPIPE) return status;
    TRY(written);
    return status;
  }

  PathArguments where_;
  Console console_;
  RelPath folder_;  // DIR, in the workspace
  std::unique_ptr<history::History> history_;
  HistoryChoice choice_;
};

class LogCommand final : public ReviewCommand {
 public:
  void declare(Arguments& arguments) override {
    where_.declare_folder(arguments);
    arguments.flag("--json", as_json_, "Print JSON");
    choice_.declare(arguments);
  }

  Result<int> run() override {
    TRY(open_history("log"));
    return status_after(as_json_ ? print_json() : print_text(), 0);
  }

 private:
  static std::time_t seconds_at(const history::Step& step) {
    return to_timespec(step.info.time_ns).tv_sec;
  }

  static std::string describe(const history::StepInfo& info) {
    std::vector<std::string> words;
    words.reserve(info.words.size());
    for (const std::string& word : info.words) words.push_back(shell_word(word));
    if (info.kind == history::StepKind::kCommand) return fmt::format("{}", fmt::join(words, " "));
    return fmt::format("[{}{}{}]", name_of(info.kind), info.detail.empty() ? "" : " ",
                       printable(info.detail));
  }

  Status print_text() {
    constexpr const char* kRow = "{:>4}  {:<19}  {:>4}  {:<14}  {}";
    Pager pager;
    bool has_steps = false;
    TRY(history_->steps().for_each([&](const history::Step& step) -> Result<bool> {
      if (!std::exchange(has_steps, true))
        TRY(pager.write_line(fmt::format(kRow, "STEP", "TIME", "EXIT", "FILES", "COMMAND"), "1"));
      const history::StepInfo& info = step.info;
      TRY(pager.write_line(
          fmt::format(kRow, step.number, fmt::format("{:%F %T}", fmt::localtime(seconds_at(step))),
                      info.status ? std::to_string(*info.status) : "",
                      fmt::format("+{} ~{} -{}", info.added, info.modified, info.deleted),
                      describe(info) + (step.is_undone ? "  (undone)" : ""))));
      return true;
    }));
    if (!has_steps) console_.notice("nothing has changed yet");
    return {};
  }

  Status print_json() {
    using nlohmann::ordered_json;
    ordered_json steps = ordered_json::array();
    TRY(history_->steps().for_each([&](const history::Step& step) {
      const history::StepInfo& info = step.info;
      ordered_json command;
      for (const std::string& word : info.words) command.push_back(printable(word));
      steps.push_back({{"step", step.number},
                       {"time", format_time(time_from_seconds(seconds_at(step)))},
                       {"kind", name_of(info.kind)},
                       {"command", command},
                       {"status", info.status ? ordered_json(*info.status) : ordered_json()},
                       {"detail", text_or_null(info.detail)},
                       {"added", info.added},
                       {"modified", info.modified},
                       {"deleted", info.deleted},
                       {"undone", step.is_undone}});
      return true;
    }));
    print_report({{"steps", steps}});
    return {};
  }

  bool as_json_ = false;
};

class DiffCommand final : public ReviewCommand {
 public:
  void declare(Arguments& arguments) override {
    arguments.option("--step", "N", step_, "Show what this step changed");
    arguments.flag("--stat", stat_, "Count each file's changed lines");
    arguments.flag("--name-status", name_status_, "List each file with the kind of its change");
    arguments.flag("--binary", patch_.binary, "Include binary files, for `git apply`");
    choice_.declare(arguments);
    where_.declare(arguments, "With PATHs, it shows only those, even if they are held.");
  }

  Result<int> run() override {
    if (stat_ && name_status_) return usage_error("give either --stat or --name-status");
    const std::optional<int64_t> step = TRY(parse_step("--step", step_));
    TRY(open_history("diff"));
    const std::vector<RelPath> named = TRY(where_.paths(folder_));
    paths_ = {named.begin(), named.end()};
    const history::HistorySettings settings = TRY(history_->settings());
    auto pinned = PinnedTree::pin(settings.workspace);
    if (!step && settings.workspace.empty()) return no_workspace();
    if (!step) TRY(pinned);
    history::Operation operation{*history_, pinned.value_or(nullptr), nullptr, true};
    operation.problems.set_pull_command("hermitfs pull " + shell_word(settings.workspace));

    using Style = history::PatchOptions::Style;
    patch_.style = stat_ ? Style::kStat : name_status_ ? Style::kNameStatus : Style::kPatch;
    bool is_whole = true;
    patch_.on_unreadable = [&](const RelPath& path, const Error& error) {
      is_whole = false;
      operation.problems.announce(
          fmt::format("not shown: {}: {}", printable(path.str()), error.message));
    };
    Status written;
    {
      Pager pager;
      patch_.write = [&](history::PatchLine kind, std::string_view line) {
        constexpr std::array kColours{"1", "36", "32", "31", ""};
        return pager.write_line(line, kColours.at(static_cast<size_t>(kind)));
      };
      written = step ? show_step(operation, *step) : show_pending(operation, settings);
    }
    std::fflush(stdout);
    for (const std::string& line : operation.problems.take_notices().lines) console_.notice(line);
    if (written && !step) console_.notice(ending_);
    return status_after(written, is_whole ? 0 : kExitFailure);
  }

 private:
  Status show_step(history::Operation& operation, int64_t number) {
    const history::Step step = TRY(history_->steps().at(number));
    std::vector<history::FileChange> changes;
    for (const auto& [path, change] : TRY(history_->steps().changes(step.id, step.info.kind)))
      if (history::is_chosen(paths_, path)) changes.push_back({path, change.before, change.after});
    history::Versions versions(history_->store(), operation.workspace);
    patch_.read = [&](const RelPath& path, const sync::Node& node) {
      return versions.read_whole(path, node);
    };
    return history::write_patch(std::move(changes), patch_);
  }

  Status show_pending(history::Operation& operation, const history::HistorySettings& settings) {
    const history::PlaceRecord place = TRY(history_->workspace()).value();
    const Rules rules = TRY(WorkspaceRules(place.folder, settings.root_is_home).current_on_host());
    const int64_t latest = TRY(history_->steps().latest_number());
    TRY(history::write_pull_as_patch(operation, {place, operation.workspace, rules},
                                     {{.paths = paths_}, latest}, patch_));
    if (operation.changes.empty())
      ending_ = fmt::format("nothing to pull at step {}", latest);
    else if (place.mirrored)
      ending_ = fmt::format(
          "this is held at step {0}; `hermitfs pull{1} --at {0} -- PATH` accepts a path", latest,
          choice_.flag());
    else
      ending_ = fmt::format(
          "this is the sandbox at step {0}; `hermitfs pull{1} --at {0}{2}` brings exactly this",
          latest, choice_.flag(), paths_.empty() ? "" : " -- PATH");
    return {};
  }

  std::optional<std::string> step_;
  bool stat_ = false;
  bool name_status_ = false;
  history::PathSet paths_;
  history::PatchOptions patch_;
  std::string ending_;  // the last notice, which names the step
};

}  // namespace

std::unique_ptr<Command> make_log_command() { return std::make_unique<LogCommand>(); }
std::unique_ptr<Command> make_diff_command() { return std::make_unique<DiffCommand>(); }

}  // namespace hermitfs
