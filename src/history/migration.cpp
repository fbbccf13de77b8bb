#include "history/migration.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <filesystem>

#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "history/target.h"
#include "policy/symlink_rule.h"
#include "sync/baseline.h"
#include "tree/tree_walk.h"

namespace hermitfs::history {
namespace {

constexpr std::string_view kManifestHeader = "hermitfs seed manifest 1\n";
constexpr std::string_view kUndoHeader = "hermitfs undo 1\n";
// Past this size, 0.1.0 had other digests for files with long runs of zeros.
constexpr uint64_t kLargestPlainDigest = 64 << 20;

// An undo step was a numbered folder. Its log is a header, and then these as repeated field 1.
struct UndoEntry {
  RelPath path;
  Node before;
  Node after;
  std::string target;  // if `before` is a symlink
  uint64_t file = 0;   // the name of the file beside the log that holds `before`; 0 for none
  bool intermediate = false;
  uint64_t joins_step = 0;  // in an entry without a path: the steps from there on are one command's
  HERMITFS_FIELDS(path, before, after, target, file, intermediate, joins_step)
};

// As many as can be read: a kill may have cut the last one short.
std::vector<UndoEntry> parse_undo_log(std::string_view log) {
  std::vector<UndoEntry> entries;
  if (!log.starts_with(kUndoHeader)) return entries;
  log.remove_prefix(kUndoHeader.size());
  try {
    protozero::pbf_reader reader(log.data(), log.size());
    while (reader.next() && reader.wire_type() == protozero::pbf_wire_type::length_delimited) {
      Result<UndoEntry> entry = decode<UndoEntry>(reader.get_bytes());
      if (!entry) break;
      entries.push_back(std::move(*entry));
    }
  } catch (const protozero::exception&) {  // NOLINT(bugprone-empty-catch): its files stay
  }
  return entries;
}

Status set_unmigrated_aside(History& history, const std::string& path,
                            const History::Notify& notify) {
  const std::string folder = history.folder() + kUnmigratedFolder;
  TRY(make_private_folder(folder));
  const std::string aside = damaged_path(folder + path.substr(path.rfind('/')));
  TRY(check_call(::rename(path.c_str(), aside.c_str()), printable(path)));
  notify(fmt::format("what the history could not take over from {} is in {}", printable(path),
                     printable(aside)));
  return {};
}

Status migrate_seed(History& history, const std::string& path, const History::Notify& notify) {
  const Result<std::string> bytes = read_file(path, SIZE_MAX - 1);
  if (bytes.code() == ENOENT) return {};
  const Result<sync::Manifest> manifest = bytes ? parse_manifest(*bytes) : bytes.error();
  if (!manifest) return set_unmigrated_aside(history, path, notify);
  Nodes nodes;
  for (const sync::ManifestEntry& entry : *manifest) {
    const auto mode = static_cast<uint16_t>(entry.mode & sync::kSyncedModeBits);
    nodes[entry.path] = S_ISDIR(entry.mode) ? Node{sync::Kind::kFolder, 0, mode}
                        : S_ISLNK(entry.mode)
                            ? Node{sync::Kind::kSymlink, 0, 0, entry.size, 0, entry.digest}
                            : Node{sync::Kind::kFile, 0, mode, entry.size, 0, entry.digest};
  }
  TRY(history.tables().transact([&]() -> Status {
    if (TRY(history.settings()).knowledge != HistorySettings::Knowledge::kNothing) return {};
    TRY(history.paths().observe(nodes, Paths::Origin::kSeed, nullptr));
    return history.set_knowledge(HistorySettings::Knowledge::kAll);
  }));
  TRY(history.tables().flush());
  return check_call(::unlink(path.c_str()), printable(path));
}

class UndoMigration {
 public:
  UndoMigration(History& history, Place place, std::string workspace)
      : history_(history), place_(place), workspace_(std::move(workspace)) {}

  Status take_step(const std::filesystem::path& folder, uint64_t number) {
    const std::filesystem::path log = folder / "log";
    struct stat facts {};
    if (::stat(log.c_str(), &facts) != 0) return {};  // it was undone
    const auto kept = TRY(PinnedTree::pin(folder));
    OpenStep step;
    step.info.time_ns = to_ns(facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec);
    numbers_[number] = TRY(history_.steps().latest_number());
    std::vector<std::filesystem::path> taken{log};
    std::vector<UndoEntry> entries = parse_undo_log(TRY(read_file(log, SIZE_MAX - 1)));
    for (UndoEntry& entry : entries) {
      if (entry.joins_step != 0) step.info.since = numbers_.lower_bound(entry.joins_step)->second;
      if (entry.path.is_root()) continue;
      const Status stored = take_entry(*kept, step, entry);
      if (!stored && stored.code() != ENOENT) return stored;
      if (stored && entry.file != 0) taken.push_back(folder / std::to_string(entry.file));
    }
    const std::optional<int64_t> since = step.info.since;
    // The end of a command that added nothing to its earlier steps only joins those.
    if (TRY(history_.close(step)) == 0 && since)
      TRY(history_.steps().amend(TRY(history_.steps().latest_number()),
                                 [&](StepInfo& info) { info.since = since; }));
    TRY(history_.tables().flush());
    for (const std::filesystem::path& file : taken) ::unlink(file.c_str());
    ::rmdir(folder.c_str());
    return {};
  }

 private:
  Status take_entry(PinnedTree& kept, const OpenStep& step, UndoEntry& entry) {
    // No quota applies: 0.1.0 kept as much.
    ContentWriter writer(history_.store(), [](uint64_t) { return Status(); });
    Transition transition{entry.before, entry.after};
    const auto last = latest_.find(entry.path);
    const bool is_own = last == latest_.end() || !last->second.same_content(entry.before);
    const ContentLabel label{.path = entry.path, .from_host = true, .own = is_own};
    if (entry.before.is_symlink()) {
      const std::string target =
          contained_target(entry.path, entry.target, workspace_).value_or(entry.target);
      transition.before = with_bytes(entry.before, target);
      writer.begin(label, target.size());
      TRY(writer.add(target));
      TRY(writer.end(transition.before));
    } else if (entry.file != 0) {
      // A program that had the file open may have written to it since it was kept.
      const RelPath name = TRY(RelPath::parse(std::to_string(entry.file)));
      const UniqueFd file = TRY(sync::open_regular(kept, name, &transition.before.size));
      transition.before.digest = TRY(digest_file(file.get(), transition.before.size));
      transition.ownership = unusual_ownership(kept, name);
      writer.begin(label, transition.before.size);
      TRY(for_each_block(
          file.get(), 0, transition.before.size,
          [&](std::string_view block) { return writer.add(block); },
          [&](uint64_t hole) { return writer.add_hole(hole); }));
      TRY(writer.end(transition.before));
    }
    TRY(writer.flush());
    latest_[entry.path] = entry.after;
    renew_digest(entry.path, transition.after);
    if (is_own && has_bytes(transition.before))
      TRY(history_.paths().set_own(entry.path, transition.before));
    return history_.steps().record(step, place_, entry.path, std::move(transition));
  }

  void renew_digest(const RelPath& path, Node& node) const {
    if (node.size <= kLargestPlainDigest) return;
    const auto tree = PinnedTree::pin(workspace_);
    const Result<Attr> attr = tree ? (*tree)->stat(path) : tree.error();
    if (!attr || attr->size != node.size || attr->mtime_ns != node.mtime_ns) return;
    if (const auto hashed = sync::hash_file(**tree, path, *attr, {})) node.digest = hashed->digest;
  }

  History& history_;
  const Place place_;
  const std::string workspace_;
  std::map<uint64_t, int64_t> numbers_;  // for each old step, the latest new one before it
  Nodes latest_;                         // what the syncs left at each path
};

Status migrate_undo(History& history, const std::string& folder, const std::string& workspace,
                    const History::Notify& notify) {
  if (::access(folder.c_str(), F_OK) != 0) return {};
  std::map<uint64_t, std::filesystem::path> steps;
  for (const std::filesystem::path& step : list_folder(folder))
    if (const auto number = parse_number(step.filename().native())) steps.emplace(*number, step);
  UndoMigration migration(history, TRY(history.set_workspace(workspace, true)).id, workspace);
  for (const auto& [number, step] : steps) TRY(migration.take_step(step, number));
  return ::rmdir(folder.c_str()) == 0 ? Status() : set_unmigrated_aside(history, folder, notify);
}

}  // namespace

// After the header come batches of entries, each an encoded record after a line with its length.
Result<sync::Manifest> parse_manifest(std::string_view bytes) {
  const Error damaged{kDamaged, "the seed's manifest is damaged"};
  if (!bytes.starts_with(kManifestHeader)) return damaged;
  sync::Manifest manifest;
  for (bytes.remove_prefix(kManifestHeader.size()); !bytes.empty();) {
    const size_t line_end = bytes.find('\n');
    const std::optional<uint64_t> size = parse_number(bytes.substr(0, line_end));
    if (!size || line_end == bytes.npos || *size >= bytes.size() - line_end) return damaged;
    Result<sync::Manifest> batch = decode<sync::Manifest>(bytes.substr(line_end + 1, *size));
    if (!batch) return damaged;
    std::ranges::move(*batch, std::back_inserter(manifest));
    bytes.remove_prefix(line_end + 1 + *size);
  }
  if (std::ranges::any_of(manifest, [](const auto& entry) { return entry.path.is_root(); }))
    return damaged;
  return manifest;
}

Status migrate(History& history, const std::string& state_folder, const std::string& workspace,
               const History::Notify& notify) {
  TRY(migrate_seed(history, state_folder + "/seed-manifest", notify));
  return migrate_undo(history, state_folder + "/mirror/undo", workspace, notify);
}

Status migrate_pulls(History& history, const std::string& state_folder, const PlaceRecord& place,
                     bool keeps_file) {
  const std::string folder = state_folder + "/pulls/" + Digest::of(place.folder).hex();
  if (::access((folder + "/baseline.db").c_str(), F_OK) != 0) return {};
  sync::SyncState pulled;
  // Without it, a file that differs arrives as a conflict copy.
  if (!sync::Baseline::open(folder + "/baseline.db", pulled)) return {};
  TRY(history.tables().transact([&]() -> Status {
    for (const auto& [path, state] : pulled.rows())
      if (state.base.nodes.sandbox.is_syncable())
        TRY(history.paths().set_base(place.id, path, state.base.nodes.sandbox));
    return {};
  }));
  if (keeps_file) return {};
  TRY(history.tables().flush());
  return remove_tree(folder);
}

}  // namespace hermitfs::history
