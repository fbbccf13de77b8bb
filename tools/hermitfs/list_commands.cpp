// `list` and `explain`. Neither asks a provider anything.

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "backends/backend.h"
#include "base/json.h"
#include "base/text.h"
#include "commands.h"
#include "console.h"
#include "explain_paths.h"
#include "sandbox/locks.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/saved_work.h"
#include "sandbox/undelivered.h"
#include "sandbox_report.h"

namespace hermitfs {
namespace {

using nlohmann::ordered_json;

std::string rough_span(int64_t seconds) {
  using std::chrono::floor;
  const std::chrono::seconds span(std::max<int64_t>(seconds, 1));
  if (span >= 48h) return format_duration(floor<std::chrono::days>(span));
  return format_duration(span >= 1min ? floor<std::chrono::minutes>(span) : span);
}

struct ListedSandbox {
  SandboxRecord record;
  Settings settings;
  std::vector<std::string> mountpoints;  // printable

  static Result<ListedSandbox> of(const SandboxRecord& record) {
    ListedSandbox listed{record, TRY(recorded_settings(record)), TRY(mountpoints_of(record))};
    for (std::string& path : listed.mountpoints) path = printable(path);
    return listed;
  }

  std::string state() const {
    const bool ready = record.state == SandboxRecord::State::kReady;
    if (ready && record.is_past_deletion(wall_time_now())) return "expired";
    return ready && record.seeding ? "seeding" : std::string(name_of(record.state));
  }

  Result<ordered_json> to_json() const {
    const auto time = [](int64_t at) {
      return text_or_null(at ? format_time(time_from_seconds(at)) : "");
    };
    const std::string host_folder = TRY(Backend::create(settings)->host_folder());
    return ordered_json{
        {"source", printable(record.source)},
        {"backend", settings.backend->scheme},
        {"id", record.id},
        {"state", state()},
        {"mode", name_of(*settings.mode)},
        {"made_by_hermitfs", record.owned},
        {"workspace",
         text_or_null(record.seeded_from.empty() ? *settings.workspace : record.seeded_from)},
        {"remote_dir", printable(*settings.remote_dir)},
        {"host_folder", text_or_null(host_folder)},
        {"mounted", mountpoints},
        {"created", time(record.created_s)},
        {"last_used", time(record.used_s)},
        {"expires", time(record.expires_s)},
    };
  }

  std::vector<std::string> to_row() const {
    const int64_t now = seconds_of(wall_time_now());
    return {printable(record.source),
            state(),
            std::string(name_of(*settings.mode)),
            rough_span(now - record.created_s),
            mountpoints.empty() ? rough_span(now - record.used_s) : "-",
            record.expires_s > now ? rough_span(record.expires_s - now) : "-",
            mountpoints.empty() ? "-" : fmt::format("{}", fmt::join(mountpoints, ", "))};
  }
};

ordered_json saved_json(const std::vector<SavedWork>& saved) {
  ordered_json entries = ordered_json::array();
  for (const SavedWork& work : saved)
    entries.push_back({{"source", printable(work.source)},
                       {"path", printable(work.path)},
                       {"saved", format_time(work.time)}});
  return entries;
}

void print_saved(const std::vector<std::string>& headings, const std::vector<SavedWork>& saved) {
  if (saved.empty()) return;
  std::vector<std::vector<std::string>> rows{headings};
  for (const SavedWork& work : saved)
    rows.push_back({printable(work.source), format_time(work.time), printable(work.path)});
  fmt::print("\n");
  print_table(rows);
}

ordered_json histories_json(const std::vector<NamedHistory>& histories) {
  ordered_json entries = ordered_json::array();
  for (const NamedHistory& history : histories)
    entries.push_back({{"source", printable(history.source)},
                       {"id", printable(history.id)},
                       {"workspace", text_or_null(history.workspace)},
                       {"step", history.step},
                       {"ended", format_time(history.ended.value_or(WallTime()))},
                       {"kept_until", format_time(history.kept_until())},
                       {"restored_by_next_mount", history.awaits_successor}});
  return entries;
}

void print_histories(const std::vector<NamedHistory>& histories) {
  if (histories.empty()) return;
  std::vector<std::vector<std::string>> rows{
      {"HISTORY OF", "ID", "STEP", "KEPT UNTIL", "WORKSPACE"}};
  for (const NamedHistory& history : histories)
    rows.push_back({printable(history.source), printable(history.id), std::to_string(history.step),
                    format_time(history.kept_until()),
                    history.workspace.empty() ? "-" : printable(history.workspace)});
  fmt::print("\n");
  print_table(rows);
}

class ListCommand final : public Command {
 public:
  void declare(Arguments& arguments) override { arguments.flag("--json", json_, "Print JSON"); }

  Result<int> run() override {
    Registry registry = TRY(Registry::open());
    std::vector<ListedSandbox> sandboxes;
    for (const SandboxRecord& record : TRY(registry.all()))
      sandboxes.push_back(TRY(ListedSandbox::of(record)));
    const std::vector<SavedWork> archives = TRY(registry.saved_work());
    const std::vector<NamedHistory> histories = TRY(list_kept_histories());
    if (json_)
      TRY(print_json(sandboxes, archives, histories));
    else
      print_text(sandboxes, archives, histories);
    for (const std::string& sentence : TRY(registry.unrecorded())) print_error(sentence);
    for (const ListedSandbox& sandbox : sandboxes)
      if (const Status looked_after = check_not_abandoned(sandbox.record); !looked_after)
        print_error(looked_after.error().message);
    return 0;
  }

 private:
  static Status print_json(const std::vector<ListedSandbox>& sandboxes,
                           const std::vector<SavedWork>& archives,
                           const std::vector<NamedHistory>& histories) {
    ordered_json report{{"sandboxes", ordered_json::array()}};
    for (const ListedSandbox& sandbox : sandboxes)
      report["sandboxes"].push_back(TRY(sandbox.to_json()));
    report["saved_work"] = saved_json(archives);
    report["saved_commits"] = saved_json(saved_commits());
    report["histories"] = histories_json(histories);
    report["kept_undo"] = saved_json(kept_undo_in(histories));
    print_report(std::move(report));
    return {};
  }

  static void print_text(const std::vector<ListedSandbox>& sandboxes,
                         const std::vector<SavedWork>& archives,
                         const std::vector<NamedHistory>& histories) {
    std::vector<std::vector<std::string>> rows{
        {"SOURCE", "STATE", "MODE", "AGE", "IDLE", "TIME LEFT", "MOUNTED AT"}};
    for (const ListedSandbox& sandbox : sandboxes) rows.push_back(sandbox.to_row());
    if (sandboxes.empty()) rows = {{"No sandboxes."}};
    print_table(rows);
    print_saved({"SAVED WORK OF", "SAVED AT", "ARCHIVE"}, archives);
    print_saved({"SAVED COMMITS OF", "SAVED AT", "REPOSITORY"}, saved_commits());
    print_histories(histories);
    print_saved({"KEPT UNDO OF", "SAVED AT", "FOLDER"}, kept_undo_in(histories));
  }

  bool json_ = false;
};

struct ExplainedSetting {
  std::string name;
  Option::Kind kind;
  Settings::List setting;

  std::string origin() const { return setting.given() ? printable(setting.origin) : "default"; }

  ordered_json json_value() const {
    if (kind == Option::Kind::kSwitch) return setting->front() == "true";
    if (kind == Option::Kind::kValue) return text_or_null(setting->empty() ? "" : setting->front());
    ordered_json texts = ordered_json::array();
    for (const std::string& text : *setting) texts.push_back(printable(text));
    return texts;
  }

  std::string text_value() const {
    return setting->empty() ? "-" : printable(fmt::format("{}", fmt::join(*setting, ", ")));
  }
};

std::vector<ExplainedSetting> explain_settings(const Settings& settings) {
  using enum Option::Kind;
  const BackendDescriptor& backend = *settings.backend;
  std::vector<ExplainedSetting> rows{
      {"backend", kValue, {{std::string(backend.scheme)}, settings.backend_origin}},
      {backend.traits.names_host ? "target" : "name",
       kValue,
       {{*settings.name}, settings.name.origin}}};
  for (const Option& option : options_of(backend))
    if (const Settings::List setting = option.read(settings);
        setting.given() || option.persistence != Option::Persistence::kAlias)
      rows.push_back({option.name, option.kind, setting});
  Settings::List names = settings.environment;
  for (std::string& entry : names.value) entry.erase(std::min(entry.find('='), entry.size()));
  if (names.given()) rows.push_back({"environment", kList, names});
  return rows;
}

class ExplainCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    source_.declare(arguments, "The sandbox, as for mount, or a path in its mount or workspace");
    arguments.flag("--json", json_, "Print JSON");
    arguments.trailing(paths_, "Paths to show the rule for, in place of the settings");
  }

  Result<int> run() override {
    Registry registry = TRY(Registry::open());
    std::error_code missing;
    const std::string operand = source_.text_or(".");
    if (operand.find(':') == std::string::npos || std::filesystem::exists(operand, missing)) {
      const PathLocation place = TRY(PathLocation::of(operand, registry));
      if (paths_.empty() && source_.given() && !place.inside.is_root()) paths_ = {"."};
      if (!paths_.empty()) return print_paths(place);
      if (place.record) source_.set(place.record->source);
    }

    MergedSettings merged{TRY(source_.resolve())};
    const std::optional<SandboxRecord> record = TRY(registry.find(merged.settings.source()));
    if (!paths_.empty()) {
      PathLocation place = record ? TRY(PathLocation::top_of(*record)) : PathLocation();
      if (merged.settings.workspace.given()) place.workspace = *merged.settings.workspace;
      return print_paths(place);
    }
    std::optional<ListedSandbox> listed;
    if (record) {
      listed = TRY(ListedSandbox::of(*record));
      if (!listed->mountpoints.empty()) inherit_from_mount(listed->settings, merged.settings);
      merged = TRY(merge_with_record(merged.settings, *record));
    }
    if (json_)
      TRY(print_json(merged, listed));
    else
      print_text(merged, listed);
    return 0;
  }

 private:
  // A new mount would not get all of these from the record, but the one that runs has them.
  static void inherit_from_mount(const Settings& mounted, Settings& asked) {
    for (const Option& option : options_of(*asked.backend))
      if (option.persistence != Option::Persistence::kAlias && !option.read(asked).given())
        option.copy(mounted, asked);
  }

  Result<int> print_paths(const PathLocation& place) const {
    const ordered_json paths = TRY(explain_paths(place, paths_));
    if (json_)
      print_report({{"workspace", text_or_null(place.workspace)}, {"paths", paths}});
    else
      print_explained_paths(paths);
    return 0;
  }

  static Status print_json(const MergedSettings& merged,
                           const std::optional<ListedSandbox>& listed) {
    ordered_json settings;
    for (const ExplainedSetting& row : explain_settings(merged.settings))
      settings[row.name] = {{"value", row.json_value()}, {"origin", row.origin()}};
    print_report({{"source", printable(merged.settings.source())},
                  {"settings", settings},
                  {"sandbox", listed ? TRY(listed->to_json()) : ordered_json()},
                  {"notices", merged.notices},
                  {"recreate_needed", text_or_null(merged.conflict)}});
    return {};
  }

  static void print_text(const MergedSettings& merged, const std::optional<ListedSandbox>& listed) {
    fmt::print(
        "{}: {}\n\n", printable(merged.settings.source()),
        listed ? fmt::format("{}, id {}", listed->state(), listed->record.id) : "not on record");
    std::vector<std::vector<std::string>> rows{{"SETTING", "VALUE", "FROM"}};
    for (const ExplainedSetting& row : explain_settings(merged.settings))
      rows.push_back({row.name, row.text_value(), row.origin()});
    print_table(rows);
    for (const std::string& notice : merged.notices) fmt::print("\n{}\n", notice);
    if (!merged.conflict.empty()) fmt::print("\n{}\n", merged.conflict);
  }

  SourceArguments source_;
  std::vector<std::string> paths_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_list_command() { return std::make_unique<ListCommand>(); }
std::unique_ptr<Command> make_explain_command() { return std::make_unique<ExplainCommand>(); }

}  // namespace hermitfs
