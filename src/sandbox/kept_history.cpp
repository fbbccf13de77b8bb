#include "sandbox/kept_history.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include <tuple>

#include "base/atomic_file.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "history/history.h"
#include "sandbox/settings.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr const char* kKeptHistoryExtension = ".history";
// In a kept history's folder. The first one's time is the sandbox's end, and the second is empty.
constexpr const char* kSourceFile = "/source";
constexpr const char* kSuccessionFile = "/awaits-successor";
// In any history's folder.
constexpr const char* kForkFile = "/fork-of";

Status read_summary(NamedHistory& named) {
  const auto history = TRY(history::History::open(named.folder));
  const history::HistorySettings settings = TRY(history->settings());
  named.workspace = settings.workspace;
  named.mountpoint = settings.mountpoint;
  named.fork_of = read_file(named.folder + kForkFile, RelPath::kMaxLength).value_or("");
  named.step = TRY(history->steps().latest_number());
  if (const Result<history::Step> step = history->steps().at(named.step))
    named.step_time = time_from_seconds(to_timespec(step->info.time_ns).tv_sec);
  const int64_t paths = TRY(history->paths().count());
  named.is_restorable = paths > 0 && !settings.workspace.empty() &&
                        settings.knowledge != history::HistorySettings::Knowledge::kNothing;
  return {};
}

// With the time of the sandbox's end in nanoseconds, and only what the small files tell.
std::pair<int64_t, NamedHistory> read_kept_folder(const std::filesystem::path& folder) {
  const std::string source_file = folder.native() + kSourceFile;
  struct stat file {};
  if (::stat(source_file.c_str(), &file) != 0) ::stat(folder.c_str(), &file);
  return {to_ns(file.st_mtim.tv_sec, file.st_mtim.tv_nsec),
          {.id = folder.stem(),
           .source = read_file(source_file, 2 * RelPath::kMaxLength).value_or("unknown"),
           .folder = folder,
           .state_folder = folder,
           .ended = time_from_seconds(file.st_mtime),
           .awaits_successor = path_exists(folder.native() + kSuccessionFile)}};
}

Result<std::vector<NamedHistory>> kept_history_folders() {
  std::vector<std::pair<int64_t, NamedHistory>> found;
  for (const std::filesystem::path& folder : list_folder(TRY(state_home_path()) + "/saved"))
    if (folder.extension() == kKeptHistoryExtension) found.push_back(read_kept_folder(folder));
  std::ranges::sort(found, {}, [](const auto& entry) { return entry.first; });
  std::vector<NamedHistory> kept;
  kept.reserve(found.size());
  for (auto& [time_ns, history] : found) kept.push_back(std::move(history));
  return kept;
}

std::string canonical_source(const std::string& name) {
  Settings settings;
  return resolve_settings(settings, name) ? settings.source() : name;
}

}  // namespace

std::string NamedHistory::describe_step() const {
  return step_time ? fmt::format("step {} ({})", step, format_time(*step_time)) : "its seed";
}

Result<NamedHistory> history_of(const SandboxRecord& record) {
  NamedHistory named{.id = record.id, .source = record.source};
  named.folder = TRY(record.history_path());
  named.state_folder = TRY(record.state_path());
  std::ignore = read_summary(named);
  return named;
}

Status set_fork_of(const std::string& history_folder, const std::string& id) {
  return write_atomically(history_folder + kForkFile, id, AtomicFile::kVolatile);
}

Result<std::vector<NamedHistory>> list_kept_histories() {
  std::vector<NamedHistory> kept = TRY(kept_history_folders());
  for (NamedHistory& history : kept) std::ignore = read_summary(history);
  return kept;
}

Result<NamedHistory> find_history(Registry& registry, const std::string& name) {
  const std::string source = canonical_source(name);
  const auto is_named = [&](const auto& each) {
    return each.id == name || each.source == name || each.source == source;
  };
  std::optional<NamedHistory> kept;
  for (NamedHistory& history : TRY(kept_history_folders()))
    if (is_named(history)) kept = std::move(history);
  if (kept) std::ignore = read_summary(*kept);
  // A sandbox whose root was replaced shares its id with the history that it has left.
  if (kept && kept->id == name) return std::move(*kept);
  std::optional<NamedHistory> unserved;
  for (const SandboxRecord& record : TRY(registry.all())) {
    if (!is_named(record)) continue;
    if (record.was_served()) return history_of(record);
    unserved = TRY(history_of(record));
  }
  if (kept) return std::move(*kept);
  if (unserved) return std::move(*unserved);
  return Error{ENOENT, fmt::format("there is no history of {}; `hermitfs list` shows the sandboxes "
                                   "and the histories that are kept",
                                   printable(name))};
}

Result<NamedHistory> move_to_kept_histories(const SandboxRecord& record, bool awaits_successor) {
  const std::string folder = TRY(record.history_path());
  TRY(write_atomically(folder + kSourceFile, record.source, AtomicFile::kVolatile));
  if (awaits_successor)
    TRY(write_atomically(folder + kSuccessionFile, "", AtomicFile::kVolatile));
  else
    ::unlink((folder + kSuccessionFile).c_str());  // of an attempt that was killed
  const UniqueFd opened =
      TRY(own_fd(::open(folder.c_str(), O_RDONLY | O_CLOEXEC), printable(folder)));

  const std::string kept =
      unused_path(TRY(state_home("saved")) + "/" + record.id, kKeptHistoryExtension);
  TRY(check_call(::rename(folder.c_str(), kept.c_str()), printable(kept)));
  TRY(flush_filesystem(opened.get()));
  NamedHistory moved = read_kept_folder(kept).second;
  std::ignore = read_summary(moved);
  return moved;
}

Result<std::optional<NamedHistory>> find_predecessor(const std::string& source) {
  std::optional<NamedHistory> found;
  for (NamedHistory& history : TRY(kept_history_folders()))
    if (history.source == source && history.awaits_successor) found = std::move(history);
  if (found) std::ignore = read_summary(*found);
  return found;
}

Result<bool> cancel_succession(const std::string& source) {
  bool awaited = false;
  for (const NamedHistory& history : TRY(kept_history_folders())) {
    if (history.source != source || !history.awaits_successor) continue;
    const std::string file = history.folder + kSuccessionFile;
    TRY(check_call(::unlink(file.c_str()), printable(file)));
    awaited = true;
  }
  return awaited;
}

Status remove_kept_history(const NamedHistory& history) { return remove_tree(history.folder); }

std::string explain_kept_history(const NamedHistory& history) {
  return fmt::format(
      "Its history, up to {1}, is kept for {2} days: `hermitfs log --source {0}` reads it, and "
      "`hermitfs mount --restore {0}` starts from it",
      printable(history.id), history.describe_step(), kHistoryRetention.count());
}

}  // namespace hermitfs
