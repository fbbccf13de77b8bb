#include "history/history.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include "base/text.h"
#include "base/xdg.h"

namespace hermitfs::history {
namespace {

// A larger file is not read whole at each mount, but only once damage was met in it.
constexpr off_t kLargestCheckedAtOpen = 4 << 20;

Status check_before_use(const std::string& path) {
  if (::access(Tables::damage_marker(path).c_str(), F_OK) == 0) return Error{kDamaged};
  struct stat file {};
  const bool is_large = ::stat(path.c_str(), &file) == 0 && file.st_size > kLargestCheckedAtOpen;
  return is_large ? Status() : Database::check(path);
}

}  // namespace

History::History(std::string folder, uint64_t quota, std::unique_ptr<Tables> tables)
    : folder_(std::move(folder)),
      quota_(quota),
      tables_(std::move(tables)),
      store_(*tables_),
      steps_(*tables_),
      paths_(*tables_, steps_) {}

Result<std::unique_ptr<History>> History::open_or_create(const std::string& folder, uint64_t quota,
                                                         const Notify& notify) {
  TRY(make_private_folder(folder));
  const std::string path = tables_in(folder);
  const Status sound = check_before_use(path);
  Result<std::unique_ptr<Tables>> opened = sound ? Tables::open(path) : sound.error();
  if (opened.code() == kDamaged) {
    const std::string aside = TRY(Database::set_aside(path));
    ::unlink(Tables::damage_marker(path).c_str());
    notify(fmt::format("the history was damaged, and is now {}. A new one starts here",
                       printable(aside)));
    opened = Tables::open(path);
  }
  std::unique_ptr<Tables> tables = TRY(std::move(opened));
  std::unique_ptr<History> history(new History(folder, quota, std::move(tables)));
  TRY(history->store_.erase_abandoned());
  return history;
}

Result<std::unique_ptr<History>> History::open(const std::string& folder) {
  const std::string path = tables_in(folder);
  TRY(check_call(::access(path.c_str(), F_OK), printable(path)));
  std::unique_ptr<Tables> tables = TRY(Tables::open(path));
  return std::unique_ptr<History>(new History(folder, UINT64_MAX, std::move(tables)));
}

Status History::check(const std::string& folder) {
  const std::string path = tables_in(folder);
  if (::access(path.c_str(), F_OK) != 0) return {};
  TRY(Database::check(path));
  const std::unique_ptr<History> history = TRY(open(folder));
  return history->store_.check().within(printable(path));
}

Result<HistorySettings> History::settings() {
  return TRY(tables_->record<HistorySettings>("SELECT record FROM settings WHERE id = 1", {}))
      .value_or(HistorySettings());
}

Status History::change_settings(const std::function<void(HistorySettings&)>& change) {
  return tables_->transact([&]() -> Status {
    HistorySettings changed = TRY(settings());
    const std::string before = encode(changed);
    change(changed);
    const std::string after = encode(changed);
    return after == before ? Status()
                           : tables_->run("REPLACE INTO settings VALUES (1, ?)", {after});
  });
}

Status History::set_knowledge(HistorySettings::Knowledge knowledge) {
  return change_settings([&](HistorySettings& settings) { settings.knowledge = knowledge; });
}

Result<PlaceRecord> History::set_workspace(const std::string& folder, bool mirrored) {
  std::optional<PlaceRecord> place;
  TRY(tables_->transact([&]() -> Status {
    place = TRY(paths_.find_place(folder));
    if (!place) place = TRY(paths_.add_place(folder, mirrored));
    return change_settings([&](HistorySettings& settings) { settings.workspace = folder; });
  }));
  return *place;
}

Result<std::optional<PlaceRecord>> History::workspace() {
  return paths_.find_place(TRY(settings()).workspace);
}

Result<int64_t> History::last_entry_of(int64_t step_number) {
  const int64_t trimmed = TRY(settings()).trimmed;
  if (trimmed > 0 && step_number <= trimmed)
    return Error{ENOENT, fmt::format("the steps up to {} have given way to later ones", trimmed)};
  if (step_number == 0) return 0;
  return TRY(steps_.at(step_number)).last_entry;
}

Result<int64_t> History::close(OpenStep& step) {
  constexpr int64_t kTrimmedAtOnce = 100;
  const int64_t number = TRY(steps_.close(step));
  if (number > kMaxSteps && number - TRY(settings()).trimmed >= kMaxSteps + kTrimmedAtOnce)
    TRY(trim_steps(kTrimmedAtOnce));
  return number;
}

}  // namespace hermitfs::history
