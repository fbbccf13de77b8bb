#include "history/written_versions.h"

#include <algorithm>

#include "history/mirror_recorder.h"
#include "history/versions.h"

namespace hermitfs::history {
namespace {

// A file that was edited in place is rebuilt in memory from its earlier version.
constexpr uint64_t kLargestRebuiltBase = 16 << 20;
// Its content may lie in other files too.
constexpr std::string_view kDatabaseMagic = "SQLite format 3";

// Such changes make sense also on a version that is older than the one which they were made to.
bool only_appends(const WrittenFile& file, uint64_t size) {
  return std::ranges::all_of(file.changes, [&](const WrittenFile::Change& change) {
    const bool appends = !change.truncates && change.offset.value_or(size) == size;
    size += change.data.size();
    return appends;
  });
}

std::string with_changes(std::string bytes, const WrittenFile& file) {
  for (const auto& [offset, data, truncates] : file.changes) {
    const uint64_t at = offset.value_or(bytes.size());
    if (truncates || bytes.size() < at) bytes.resize(at);
    bytes.replace(at, data.size(), data);
  }
  return bytes;
}

class WrittenVersions {
 public:
  WrittenVersions(History& history, const WrittenSource& source, SnapshotParts& parts)
      : history_(history), source_(source), parts_(parts) {}

  Status run() {
    std::map<RelPath, const WrittenFile*> latest;
    for (const WrittenFiles* part : source_.files) {
      std::map<RelPath, const WrittenFile*> later;
      for (const auto& [path, file] : part->files)
        later.emplace(path, file.base && latest.contains(*file.base) ? nullptr : &file);
      later.merge(latest);
      latest = std::move(later);
    }
    for (const auto& [path, file] : latest)
      if (file != nullptr && file->state != WrittenFile::State::kUnknown) TRY(add(path, *file));
    return unless_full(writer_.flush());
  }

 private:
  static Status unless_full(Status stored) { return lacks_room(stored.code()) ? Status() : stored; }

  Node found_at(const RelPath& path, const PathRecord& record) const {
    const auto found = parts_.found.find(path);
    return found != parts_.found.end() ? found->second : record.reported();
  }

  Status add(const RelPath& path, const WrittenFile& file) {
    const PathRecord record = TRY(paths_.at(path));
    const Node found = found_at(path, record);
    // A file that has not even a new time has yet to be scanned.
    if (found.is_unsyncable() || record.hidden_by || record.newest.is_folder() ||
        (record.newest.has_content() && !parts_.found.contains(path)))
      return {};
    if (file.state == WrittenFile::State::kRemoved) {
      parts_.by_mount[path] = {};
      return {};
    }
    const std::optional<Nodes> folders = TRY(folders_to_make(path));
    Node made{.kind = sync::Kind::kFile,
              .mode = record.newest.is_file() ? record.newest.mode : file.mode_if_new,
              .mtime_ns = wall_clock_ns()};
    if (!folders || !screened(source_.rules, path, made).is_file() ||
        !TRY(rebuild(path, file, made)) || made.same_content(found))
      return {};
    made.mode = file.mode.value_or(made.mode);
    parts_.by_mount[path] = made;
    parts_.found[path] = found;
    for (const auto& [folder, node] : *folders) {
      parts_.by_mount[folder] = node.is_folder() ? node : kNewFolder;
      parts_.found[folder] = node;
    }
    return {};
  }

  // Those above `path` that the mount's step lacks, each with what the snapshot has found there.
  // Absent if the path has no place in that step.
  Result<std::optional<Nodes>> folders_to_make(const RelPath& path) {
    Nodes folders;
    for (RelPath folder = path.parent(); !folder.is_root(); folder = folder.parent()) {
      const PathRecord record = TRY(paths_.at(folder));
      const Node found = found_at(folder, record);
      const auto by_mount = parts_.by_mount.find(folder);
      const Node& node = by_mount != parts_.by_mount.end() ? by_mount->second : record.newest;
      if (found.is_unsyncable() || record.hidden_by || node.has_content()) return std::nullopt;
      if (!node.is_folder()) folders.emplace(folder, found);
    }
    return folders;
  }

  // Stores the file's bytes, and gives `made` their size and digest. False if they are not known.
  Result<bool> rebuild(const RelPath& path, const WrittenFile& file, Node& made) {
    ContentLabel label = TRY(history_.label_for_next_step(path));
    Result<std::string> bytes = std::string();
    if (file.base) {
      const PathRecord record = TRY(paths_.at(*file.base));
      const Node& base = record.newest;
      if (record.hidden_by || (!base.is_file() && (!base.absent() || file.changes.empty())))
        return false;
      if (base.is_file()) made.mode = base.mode;
      if (file.changes.empty()) return made = base, true;
      const bool is_as_opened =
          file.opened && file.opened->size == base.size && file.opened->mtime_ns == base.mtime_ns;
      if (base.size > kLargestRebuiltBase || (!is_as_opened && !only_appends(file, base.size)))
        return false;
      if (has_bytes(base)) bytes = versions_.read_whole(*file.base, base);
    }
    if (!bytes) return false;
    const std::string whole = with_changes(std::move(*bytes), file);
    if (whole.starts_with(kDatabaseMagic)) return false;
    made = with_bytes(made, whole);
    if (whole.empty() || TRY(history_.store().find(path, made))) return true;
    label.from_host = !file.base;
    label.own = source_.is_own;
    writer_.begin(std::move(label), whole.size());
    const Status added = writer_.add(whole);
    TRY(unless_full(added ? writer_.end(made) : added));
    return true;
  }

  History& history_;
  const WrittenSource& source_;
  SnapshotParts& parts_;
  Paths& paths_ = history_.paths();
  Versions versions_{history_.store(), source_.workspace};
  ContentWriter writer_{history_.store(), history_.room_for(Need::kNewest)};
};

}  // namespace

Status add_written_versions(History& history, const WrittenSource& source, SnapshotParts& parts) {
  const auto is_empty = [](const WrittenFiles* part) { return part->files.empty(); };
  if (std::ranges::all_of(source.files, is_empty)) return {};
  return WrittenVersions(history, source, parts).run();
}

}  // namespace hermitfs::history
