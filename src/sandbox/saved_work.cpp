#include "sandbox/saved_work.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <map>
#include <set>

#include "base/atomic_file.h"
#include "base/blocks.h"
#include "base/damage.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "git/kept_commits.h"
#include "policy/symlink_rule.h"
#include "remotesync/rescue.h"
#include "sandbox/recorded_settings.h"
#include "sync/baseline.h"
#include "sync/undo_log.h"
#include "tree/pinned_tree.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

sync::Manifest last_synced(const std::string& baseline_path) {
  sync::Manifest manifest;
  sync::SyncState sync_state;
  if (::access(baseline_path.c_str(), F_OK) != 0 ||
      !sync::Baseline::open(baseline_path, sync_state))
    return manifest;
  for (const auto& [path, row] : sync_state.rows())
    if (const sync::Node& base = row.base.nodes.sandbox; base.is_syncable())
      manifest.push_back(sync::ManifestEntry::of(path, base));
  return manifest;
}

Result<sync::Manifest> seeded(const std::string& path, const std::string& aside_folder) {
  Result<sync::Manifest> manifest = sync::load_manifest(path);
  if (manifest) return manifest;
  const std::string aside = damaged_path(aside_folder + path.substr(path.rfind('/')));
  TRY(check_call(::rename(path.c_str(), aside.c_str()),
                 "cannot set aside the damaged " + printable(path)));
  spdlog::warn(
      "the list of what was seeded is damaged, so every file is saved; it is set aside as {}",
      printable(aside));
  return sync::Manifest();
}

// A file is read, since its size and time can outlast its content in a power cut.
bool has_content_of(PinnedTree& workspace, const Attr& attr, const sync::ManifestEntry& entry) {
  if ((attr.mode & S_IFMT) != (entry.mode & S_IFMT)) return false;
  if (attr.is_folder()) return true;
  if (attr.is_symlink()) {
    const auto target = contained_target(entry.path, attr.target, workspace.root_path());
    return Digest::of(target.value_or(attr.target)) == entry.digest;
  }
  if (attr.size != entry.size) return false;
  const Result<UniqueFd> file = workspace.open_fd(entry.path, O_RDONLY | O_NONBLOCK);
  const Result<Digest> digest = file ? digest_file(file->get(), entry.size) : file.error();
  return digest && *digest == entry.digest;
}

// What a rescue need not save: the paths that the sandbox was seeded with, or had at a mirror's
// last sync, as far as the host's workspace still has them on its disk. A damaged manifest is set
// aside in `aside_folder`, since its own folder may be about to go with the sandbox.
Result<sync::Manifest> rescue_base(const SandboxRecord& record, const std::string& aside_folder) {
  const Settings settings = TRY(recorded_settings(record));
  const bool mirrors = *settings.mode == Mode::kMirror;
  sync::Manifest listed = mirrors ? last_synced(TRY(record.state_path()) + "/mirror/baseline.db")
                                  : TRY(seeded(TRY(record.manifest_path()), aside_folder));
  sync::Manifest base;
  const auto workspace = PinnedTree::pin(mirrors ? *settings.workspace : record.seeded_from);
  if (!workspace) return base;
  for (sync::ManifestEntry& entry : listed) {
    TRY(InterruptScope::check());
    const Result<Attr> attr = (*workspace)->stat(entry.path);
    if (!attr) continue;
    // With no digest it matches nothing, and its deletion in the sandbox is still noted.
    if (!has_content_of(**workspace, *attr, entry)) entry.digest = {};
    base.push_back(std::move(entry));
  }
  // The host's files are about to become the only copies, so they must be on the disk.
  const UniqueFd root = TRY((*workspace)->open_fd({}, O_RDONLY | O_DIRECTORY));
  TRY(flush_filesystem(root.get()));
  return base;
}

// Beside the store's steps, whose names are numbers.
constexpr const char* kVersionsFolder = "files";
constexpr const char* kSourceFile = "source";
constexpr const char* kKeptUndoExtension = ".undo";

Status make_parents(PinnedTree& tree, const RelPath& path) {
  const RelPath folder = path.parent();
  if (tree.stat(folder)) return {};
  TRY(make_parents(tree, folder));
  return tree.make(folder, S_IFDIR | S_IRWXU);
}

// `file` is the entry's kept file, as a path in the store.
Status name_version(PinnedTree& store, const std::string& name, const RelPath& file,
                    const sync::UndoLog::Entry& entry) {
  const RelPath path = TRY(RelPath::parse(name));
  TRY(make_parents(store, path));
  if (entry.before.is_symlink()) return store.symlink(path, entry.target);
  TRY(store.link(file, path));
  // After a crash between an entry and its change, the workspace still has this very file.
  if (TRY(store.stat(path)).links > 2) return {};
  return store.change(path, {.mode = entry.before.mode, .mtime_ns = entry.before.mtime_ns});
}

// Adds the kept files that it gave a name to `named`, with number 0 for any symlink. A path that
// one step replaced twice gets STEP.2/PATH, and so on, for its later versions.
void name_step(PinnedTree& store, const sync::UndoLog& log, uint64_t step,
               std::set<RelPath>& named) {
  const auto entries = log.entries(step);
  if (!entries) return;
  std::map<RelPath, int> versions;
  for (const sync::UndoLog::Entry& entry : *entries) {
    if (entry.file == 0 && !entry.before.is_symlink()) continue;
    const int version = ++versions[entry.path];
    const std::string name =
        fmt::format("{}/{}{}/{}", kVersionsFolder, step,
                    version == 1 ? "" : fmt::format(".{}", version), entry.path.str());
    const Result<RelPath> file =
        RelPath::parse(log.file_path(step, entry.file).substr(store.root_path().size() + 1));
    if (file && name_version(store, name, *file, entry)) named.insert(*file);
  }
}

// Links the other kept files into files/unnamed: those whose log is damaged, or was retired.
Status gather_unnamed(PinnedTree& store, const std::set<RelPath>& named) {
  TreeWalk walk(store);
  TRY(walk.enter({}));
  while (const std::optional<TreeWalk::Item> found = TRY(walk.next())) {
    const std::string& name = found->path.str();
    if (name == kVersionsFolder || name == kSourceFile || found->path.name() == "log") continue;
    if (found->attr.is_folder()) TRY(walk.enter(found->path));
    if (!found->attr.is_file() || named.contains(found->path)) continue;
    const RelPath path = TRY(RelPath::parse(fmt::format("{}/unnamed/{}", kVersionsFolder, name)));
    TRY(make_parents(store, path));
    TRY(store.link(found->path, path));
  }
  return {};
}

Status name_versions(PinnedTree& store) {
  TRY(remove_tree(store.root_path() + "/" + kVersionsFolder));  // of an attempt that was killed
  const auto log = TRY(sync::UndoLog::open(store.root_path(), UINT64_MAX));
  std::set<RelPath> named;
  for (const Entry& entry : TRY(store.list({}))) {
    const char* const end = entry.name.data() + entry.name.size();
    if (uint64_t step = 0; std::from_chars(entry.name.data(), end, step).ptr == end)
      name_step(store, *log, step, named);
  }
  return gather_unnamed(store, named);
}

// The store is moved whole, by one rename, so nothing depends on its logs being readable. The
// folder for users holds hard links to the store's numbered files.
Result<std::string> move_store(const SandboxRecord& record, const std::string& folder) {
  const auto store = TRY(PinnedTree::pin(folder));
  TRY(name_versions(*store));
  if (::access((folder + "/" + kVersionsFolder).c_str(), F_OK) != 0) return std::string();
  TRY(write_atomically(folder + "/" + kSourceFile, record.source, AtomicFile::kVolatile));
  const UniqueFd opened = TRY(store->open_fd({}, O_RDONLY | O_DIRECTORY));

  const std::string stem = TRY(state_home("saved")) + "/" + record.id;
  std::string kept = stem + kKeptUndoExtension;
  for (int count = 2; ::access(kept.c_str(), F_OK) == 0; ++count)
    kept = fmt::format("{}-{}{}", stem, count, kKeptUndoExtension);
  TRY(check_call(::rename(folder.c_str(), kept.c_str()), printable(kept)));
  TRY(flush_filesystem(opened.get()));
  return kept + "/" + kVersionsFolder;
}

}  // namespace

WallTime time_to_save(const SandboxRecord& record) {
  const std::chrono::seconds lifetime(record.expires_s - record.created_s);
  return time_from_seconds(record.expires_s) - std::min<std::chrono::seconds>(lifetime / 4, 5min);
}

Result<std::string> archive_work(Link& link, const SandboxRecord& record, const std::string& path) {
  const sync::Manifest base = TRY(rescue_base(record, path.substr(0, path.rfind('/'))));
  const bool is_home = git::is_repository_at_home(link, TRY(record.state_path()));
  const RescueReport report =
      TRY(rescue(link, base, {.archive_path = path, .without_repository = is_home}));
  if (!report.incomplete) return report.saved ? path : std::string();
  Error error = *report.incomplete;
  if (report.saved) error.message += fmt::format(" (the rest is in {})", printable(path));
  return error;
}

Result<std::string> keep_undo(const SandboxRecord& record) {
  const std::string folder = TRY(record.state_path()) + "/mirror/undo";
  if (::access(folder.c_str(), F_OK) != 0) return std::string();
  const Result<std::string> kept = move_store(record, folder);
  return kept ? kept : kept.error().within("cannot keep what undo holds");
}

std::string explain_kept_undo(const std::string& folder) {
  return fmt::format(
      "What undo held is in {}: STEP/PATH there is your file as it was before that step, to copy "
      "back if you want it",
      printable(folder));
}

Status keep_commits(const SandboxRecord& record, const Notify& notify) {
  const std::string kept = TRY(git::keep_commits(TRY(record.state_path()), record.id));
  if (!kept.empty()) notify(git::explain_kept_commits(kept));
  return {};
}

Result<std::vector<SavedWork>> list_kept_undo() {
  std::vector<SavedWork> kept;
  for (const std::filesystem::path& store : list_folder(TRY(state_home_path()) + "/saved")) {
    if (store.extension() != kKeptUndoExtension) continue;
    const std::string source_file = store / kSourceFile;
    const Result<std::string> source = read_file(source_file, 2 * RelPath::kMaxLength);
    if (struct stat file{}; source && ::stat(source_file.c_str(), &file) == 0)
      kept.push_back({*source, store / kVersionsFolder, time_from_seconds(file.st_mtime)});
  }
  std::ranges::stable_sort(kept, {}, &SavedWork::time);
  return kept;
}

}  // namespace hermitfs
