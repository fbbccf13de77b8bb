#include "history/steps.h"

#include <fmt/format.h>

#include <array>
#include <atomic>

#include "base/clock.h"

namespace hermitfs::history {
namespace {

constexpr int64_t kStepsPerPage = 64;

// The time, so that no other process chooses the same.
int64_t new_step_id() {
  static std::atomic<int64_t> latest = 0;
  int64_t earlier = latest;
  int64_t id = 0;
  do id = std::max(earlier + 1, wall_clock_ns());
  while (!latest.compare_exchange_weak(earlier, id));
  return id;
}

void count_change(const Transition& change, StepInfo& info) {
  if (change.before.has_content())
    ++(change.after.has_content() ? info.modified : info.deleted);
  else if (change.after.has_content())
    ++info.added;
}

}  // namespace

std::string_view name_of(StepKind kind) {
  constexpr std::array kNames{"command", "sync",      "agent", "pull", "push",
                              "mount",   "workspace", "undo",  "redo", "adopt"};
  return static_cast<size_t>(kind) < kNames.size() ? kNames[static_cast<size_t>(kind)] : "unknown";
}

OpenStep::OpenStep(StepKind kind) : id(new_step_id()), info{.kind = kind} {}

Result<std::vector<Step>> Steps::select_steps(std::string_view rest, Tables::Values values) {
  const std::string sql =
      "SELECT id, number, last_entry, record, NOT EXISTS (SELECT 1 FROM entries WHERE step = "
      "steps.id AND undone_by = 0) FROM steps WHERE ";
  std::vector<Step> steps;
  TRY(tables_.query(sql + std::string(rest), values, [&](const Tables::Row& row) -> Status {
    StepInfo info = TRY(tables_.record_in<StepInfo>(row, 3));
    steps.push_back(
        {row.number(0), row.number(1), row.number(2), row.number(4) != 0, std::move(info)});
    return {};
  }));
  return steps;
}

Result<std::vector<StepEntry>> Steps::select_entries(std::string_view rest, Tables::Values values) {
  std::vector<StepEntry> entries;
  TRY(tables_.query("SELECT * FROM entries WHERE " + std::string(rest), values,
                    [&](const Tables::Row& row) -> Status {
                      RelPath path = TRY(tables_.path_in(row, 3));
                      Transition transition = TRY(tables_.record_in<Transition>(row, 5));
                      entries.push_back({std::move(transition), row.number(0), row.number(1),
                                         row.number(2), std::move(path), row.number(4)});
                      return {};
                    }));
  return entries;
}

Result<int64_t> Steps::last_closed_entry() {
  return tables_.number("SELECT last_entry FROM steps ORDER BY number DESC LIMIT 1");
}

Status Steps::record(const OpenStep& step, Place place, const RelPath& path,
                     Transition transition) {
  if (!transition.changes_path() && !transition.changes_base()) return {};
  return tables_.transact([&]() -> Status {
    std::optional<StepEntry> last = TRY(latest_entry(place, path));
    // An entry that a closed step's tree rests on never changes.
    if (last && last->step == step.id && same_version(last->after, transition.before) &&
        !transition.after.is_unsyncable() && last->id > TRY(last_closed_entry())) {
      TRY(erase_entry(last->id));
      transition.before = last->before;
      transition.ownership = std::move(last->ownership);
      if (last->base_before) transition.base_before = last->base_before;
      if (!transition.base_after) transition.base_after = last->base_after;
      if (!transition.changes_path() && !transition.changes_base()) return {};
    }
    TRY(tables_.run("INSERT OR IGNORE INTO steps VALUES (?, NULL, NULL, ?, ?)",
                    {step.id, static_cast<int64_t>(step.info.kind), encode(step.info)}));
    return tables_.run("INSERT INTO entries VALUES (NULL, ?, ?, ?, 0, ?)",
                       {step.id, place, path.str(), encode(transition)});
  });
}

Result<int64_t> Steps::close(OpenStep& step) {
  int64_t number = 0;
  const auto close_row = [&]() -> Status {
    const int64_t own =
        TRY(tables_.number("SELECT max(id) FROM entries WHERE step = ?", {step.id}));
    if (own == 0) return erase_if_empty(step.id);
    StepInfo info = step.info;
    if (info.time_ns == 0) info.time_ns = wall_clock_ns();
    for (const auto& [path, change] : TRY(changes(step.id, info.kind))) count_change(change, info);
    number = TRY(latest_number()) + 1;
    const int64_t earlier = TRY(last_closed_entry());
    return tables_.run(
        "REPLACE INTO steps VALUES (?, ?, ?, ?, ?)",
        {step.id, number, std::max(own, earlier), static_cast<int64_t>(info.kind), encode(info)});
  };
  const int64_t rows = TRY(tables_.number("SELECT 1 FROM steps WHERE id = ?", {step.id}));
  if (rows > 0) TRY(tables_.transact(close_row));
  step = OpenStep(step.info.kind);
  return number;
}

Result<std::vector<Step>> Steps::abandoned() {
  return select_steps("number IS NULL ORDER BY id", {});
}

Status Steps::close_abandoned() {
  for (Step& left : TRY(abandoned())) {
    OpenStep step;
    step.id = left.id;
    step.info = std::move(left.info);
    TRY(close(step));
  }
  return {};
}

Status Steps::amend(int64_t number, const std::function<void(StepInfo&)>& change) {
  for (Step& step : TRY(select_steps("number = ?", {number}))) {
    change(step.info);
    TRY(tables_.run("UPDATE steps SET kind = ?, record = ? WHERE id = ?",
                    {static_cast<int64_t>(step.info.kind), encode(step.info), step.id}));
  }
  return {};
}

Result<int64_t> Steps::latest_number() { return tables_.number("SELECT max(number) FROM steps"); }

Result<int64_t> Steps::count() { return tables_.number("SELECT count(number) FROM steps"); }

Result<int64_t> Steps::count_undoable() {
  return tables_.number(
      "SELECT count(*) FROM steps WHERE kind <= ? AND EXISTS (SELECT 1 FROM entries WHERE step = "
      "steps.id AND undone_by = 0)",
      {static_cast<int64_t>(StepKind::kPush)});
}

Result<Step> Steps::at(int64_t number) {
  std::vector<Step> found = TRY(select_steps("number = ?", {number}));
  if (!found.empty()) return std::move(found.front());
  return Error{ENOENT, fmt::format("there is no step {}; `hermitfs log` lists them", number)};
}

Result<Step> Steps::of(const StepEntry& entry) {
  std::vector<Step> found = TRY(select_steps("id = ?", {entry.step}));
  if (found.empty()) return Error{kDamaged, "the history has an entry without a step"};
  return std::move(found.front());
}

Status Steps::for_each(const std::function<Result<bool>(const Step&)>& visit) {
  for (int64_t below = INT64_MAX;;) {
    const std::vector<Step> page =
        TRY(select_steps("number < ? ORDER BY number DESC LIMIT ?", {below, kStepsPerPage}));
    if (page.empty()) return {};
    for (const Step& step : page)
      if (!TRY(visit(step))) return {};
    below = page.back().number;
  }
}

Result<std::vector<Step>> Steps::after(int64_t number, int64_t most) {
  return select_steps("number > ? ORDER BY number LIMIT ?", {number, most});
}

Result<std::vector<StepEntry>> Steps::entries(int64_t step_id) {
  return select_entries("step = ? ORDER BY id", {step_id});
}

Result<std::optional<StepEntry>> Steps::latest_entry(Place place, const RelPath& path) {
  std::vector<StepEntry> found =
      TRY(select_entries("path = ? AND place = ? ORDER BY id DESC LIMIT 1", {path.str(), place}));
  if (found.empty()) return std::nullopt;
  return std::move(found.front());
}

Result<std::vector<StepEntry>> Steps::entries_after(Place place, int64_t last_entry) {
  return select_entries("id > ? AND place = ? ORDER BY id", {last_entry, place});
}

Result<std::vector<int64_t>> Steps::touching(const RelPath& path) {
  std::vector<int64_t> numbers;
  const auto add = [&](const Tables::Row& row) {
    return numbers.push_back(row.number(0)), Status();
  };
  if (path.is_root()) {
    TRY(tables_.query("SELECT number FROM steps WHERE number > 0 ORDER BY number DESC", {}, add));
    return numbers;
  }
  // '0' is the byte after '/'.
  TRY(tables_.query(
      "SELECT number FROM steps WHERE number IS NOT NULL AND id IN (SELECT step FROM entries "
      "INDEXED BY entries_by_path WHERE path >= ?1 AND path < ?3 AND (path = ?1 OR path > ?2) AND "
      "undone_by = 0) ORDER BY number DESC",
      {path.str(), path.str() + '/', path.str() + '0'}, add));
  return numbers;
}

Result<std::map<RelPath, Transition>> Steps::changes(int64_t step_id, StepKind kind) {
  // A write through a mirror's mount may replace a version that the sandbox never had.
  const bool prefers_host = kind == StepKind::kAgentWrite || kind == StepKind::kMountWrite;
  std::map<RelPath, Transition> changes;
  std::map<RelPath, Place> places;
  for (const StepEntry& entry : TRY(entries(step_id))) {
    if (!entry.changes_path() || entry.hides_path()) continue;
    const auto [place, is_first] = places.try_emplace(entry.path, entry.place);
    const bool is_better =
        (entry.place != kSandbox) == prefers_host && (place->second != kSandbox) != prefers_host;
    if (is_first || is_better) {
      place->second = entry.place;
      changes[entry.path].before = entry.before;
    }
    if (place->second == entry.place) changes[entry.path].after = entry.after;
  }
  std::erase_if(changes, [](const auto& change) { return !change.second.changes_path(); });
  return changes;
}

Result<std::map<RelPath, Node>> Steps::versions_at(int64_t last_entry) {
  std::map<RelPath, Node> versions;
  for (StepEntry& entry : TRY(entries_after(kSandbox, last_entry)))
    versions.try_emplace(std::move(entry.path), entry.before);
  return versions;
}

Status Steps::mark_undone(int64_t entry_id, int64_t undo_id) {
  return tables_.run("UPDATE entries SET undone_by = ? WHERE id = ? AND undone_by = 0",
                     {undo_id, entry_id});
}

Status Steps::unmark_undone(int64_t undo_id) {
  return tables_.run("UPDATE entries SET undone_by = 0 WHERE undone_by = ? AND undone_by != 0",
                     {undo_id});
}

Status Steps::erase_entry(int64_t entry_id) {
  return tables_.run("DELETE FROM entries WHERE id = ?", {entry_id});
}

Status Steps::erase_if_empty(int64_t step_id) {
  return tables_.run(
      "DELETE FROM steps WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM entries WHERE step = ?1)",
      {step_id});
}

}  // namespace hermitfs::history
