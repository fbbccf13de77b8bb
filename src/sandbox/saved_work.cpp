#include "sandbox/saved_work.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>

#include "base/atomic_file.h"
#include "base/blocks.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "git/kept_commits.h"
#include "history/migration.h"
#include "history/seed_recorder.h"
#include "policy/symlink_rule.h"
#include "remotesync/rescue.h"
#include "sandbox/recorded_settings.h"
#include "sync/baseline.h"
#include "sync/sparse_writer.h"
#include "tree/pinned_tree.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

sync::Manifest last_synced(const std::string& baseline_path) {
  sync::Manifest manifest;
  sync::SyncState sync_state;
  if (!path_exists(baseline_path) || !sync::Baseline::open(baseline_path, sync_state))
    return manifest;
  for (const auto& [path, row] : sync_state.rows())
    if (const sync::Node& base = row.base.nodes.sandbox; base.is_syncable())
      manifest.push_back(sync::ManifestEntry::of(path, base));
  return manifest;
}

bool has_history(const SandboxRecord& record) {
  const std::string state = record.state_path().value_or("");
  return std::ranges::any_of(std::array{"/history", "/seed-manifest", "/mirror/undo"},
                             [&](const char* name) { return path_exists(state + name); });
}

void log_warning(const std::string& text) { spdlog::warn("{}", text); }

// If the history cannot be read, every file is saved.
sync::Manifest seeded(const SandboxRecord& record) {
  if (!has_history(record)) return {};
  const auto history = open_history(record, UINT64_MAX, log_warning);
  Result<sync::Manifest> manifest = history ? history::seed_manifest(**history) : history.error();
  if (manifest) return std::move(*manifest);
  log_warning(manifest.error().message);
  return {};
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
// last sync, as far as the host's workspace still has them on its disk.
Result<sync::Manifest> rescue_base(const SandboxRecord& record) {
  const Settings settings = TRY(recorded_settings(record));
  const bool mirrors = *settings.mode == Mode::kMirror;
  sync::Manifest listed =
      mirrors ? last_synced(TRY(record.state_path()) + "/mirror/baseline.db") : seeded(record);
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

// In the folder of a history that is kept.
constexpr const char* kVersionsFolder = "files";

// Holes stay holes. False if the store lacks that version.
Result<bool> export_version(history::Store& store, PinnedTree& folder, const RelPath& name,
                            const history::StepEntry& entry) {
  const sync::Node& node = entry.before;
  const history::ContentId id = TRY(store.find_anywhere(entry.path, node));
  if (id == 0) return false;
  history::ContentReader reader(store, id);
  TRY(make_folders(folder, name.parent(), S_IRWXU));
  if (node.is_symlink()) {
    TRY(folder.symlink(name, TRY(reader.read(0, node.size))));
    return true;
  }
  sync::SparseWriter file{TRY(folder.open_fd(name, O_WRONLY | O_CREAT | O_EXCL, 0600))};
  TRY(reader.for_each(
      0, node.size, [&](std::string_view block) { return file.write(block); },
      [&](uint64_t hole) { return file.size += hole, Status(); }));
  TRY(file.finish());
  TRY(folder.change(name, {.mode = node.mode, .mtime_ns = node.mtime_ns}));
  return true;
}

// Writes out what each step has replaced on the host, other than by a person's own hand. Returns
// whether anything is there, or could not be read.
Result<bool> export_replaced(history::History& history) {
  TRY(remove_tree(history.folder() + "/" + kVersionsFolder));  // of an attempt that was killed
  TRY(history.steps().close_abandoned());
  const auto folder = TRY(PinnedTree::pin(history.folder()));
  bool has_any = false;
  TRY(history.steps().for_each([&](const history::Step& step) -> Result<bool> {
    if (!bare_undo_takes(step.info.kind)) return true;
    std::set<RelPath> exported;
    for (const history::StepEntry& entry : TRY(history.steps().entries(step.id))) {
      if (entry.place == history::kSandbox || !history::has_bytes(entry.before) ||
          entry.before.same_content(entry.after) || entry.undone_by != 0 ||
          !exported.insert(entry.path).second)
        continue;
      const Result<RelPath> name =
          RelPath::parse(fmt::format("{}/{}/{}", kVersionsFolder, step.number, entry.path.str()));
      has_any |= !name || export_version(history.store(), *folder, *name, entry).value_or(true);
    }
    return true;
  }));
  return has_any;
}

// What was set aside in it as damaged, or could not be migrated, may hold such files too.
bool holds_unread_files(const std::string& folder) {
  return std::ranges::any_of(list_folder(folder), [](const std::filesystem::path& file) {
    return file.filename().native().find(".damaged-") != std::string::npos ||
           file.native().ends_with(history::kUnmigratedFolder);
  });
}

// The history is moved whole, by one rename, so nothing depends on its being readable.
Result<KeptHistory> move_history(const SandboxRecord& record, bool awaits_successor) {
  const std::string folder = TRY(record.history_path());
  const bool has_versions = [&] {
    const auto history = open_history(record, UINT64_MAX, log_warning);
    return history ? export_replaced(**history).value_or(true) : true;
  }();
  // Whatever stopped the migration must not cost what it has yet to take in.
  const std::string unmigrated = TRY(record.state_path()) + "/mirror/undo";
  if (::rename(unmigrated.c_str(), (folder + "/undo").c_str()) != 0 && errno != ENOENT)
    return os_error(printable(unmigrated));
  const bool has_undo = has_versions || holds_unread_files(folder);
  const NamedHistory own = TRY(history_of(record));
  if (!has_undo && !own.is_restorable && own.step == 0) {
    TRY(remove_tree(folder));
    return KeptHistory();
  }
  if (has_undo) TRY(make_folders(folder + "/" + kVersionsFolder));
  // A damaged copy of the commits must not keep the sandbox from being removed.
  if (const Status copied = git::copy_for_restore(own.state_folder, folder); !copied)
    log_warning(copied.error().within("the history is kept without the commits").message);
  const NamedHistory kept = TRY(move_to_kept_histories(record, awaits_successor));
  return KeptHistory{kept, has_undo ? kept.folder + "/" + kVersionsFolder : ""};
}

}  // namespace

Result<std::unique_ptr<history::History>> open_history(const SandboxRecord& record, uint64_t quota,
                                                       const Notify& notify) {
  const std::string folder = TRY(record.history_path());
  std::unique_ptr<history::History> history =
      TRY(history::History::open_or_create(folder, quota, notify));
  const std::string workspace = *TRY(recorded_settings(record)).workspace;
  const std::string state = TRY(record.state_path());
  TRY(history::migrate(*history, state, workspace, notify)
          .within("cannot migrate " + printable(state)));
  return history;
}

WallTime time_to_save(const SandboxRecord& record) {
  const std::chrono::seconds lifetime(record.expires_s - record.created_s);
  return time_from_seconds(record.expires_s) - std::min<std::chrono::seconds>(lifetime / 4, 5min);
}

Result<std::string> archive_work(Link& link, const SandboxRecord& record, const std::string& path) {
  const sync::Manifest base = TRY(rescue_base(record));
  const bool is_home = git::is_repository_at_home(link, TRY(record.state_path()));
  const RescueReport report =
      TRY(rescue(link, base, {.archive_path = path, .without_repository = is_home}));
  if (!report.incomplete) return report.saved ? path : std::string();
  Error error = *report.incomplete;
  if (report.saved) error.message += fmt::format(" (the rest is in {})", printable(path));
  return error;
}

std::vector<std::string> KeptHistory::explain() const {
  std::vector<std::string> sentences;
  if (history && history->is_restorable) sentences.push_back(explain_kept_history(*history));
  if (!undo.empty())
    sentences.push_back(fmt::format(
        "What undo held is in {}: STEP/PATH there is your file as it was before that step, to copy "
        "back if you want it",
        printable(undo)));
  return sentences;
}

void KeptHistory::announce(const Notify& notify) const {
  for (const std::string& sentence : explain()) notify(sentence);
}

Result<KeptHistory> keep_history(const SandboxRecord& record, bool awaits_successor) {
  if (!has_history(record)) return KeptHistory();
  const Result<KeptHistory> kept = move_history(record, awaits_successor);
  return kept ? kept : kept.error().within("cannot keep the history");
}

Status keep_commits(const SandboxRecord& record, const Notify& notify) {
  const std::string kept = TRY(git::keep_commits(TRY(record.state_path()), record.id));
  if (!kept.empty()) notify(git::explain_kept_commits(kept));
  return {};
}

std::vector<SavedWork> saved_commits() {
  std::vector<SavedWork> saved;
  for (const std::string& path : git::list_kept_commits())
    if (struct stat found{}; ::stat(path.c_str(), &found) == 0)
      saved.push_back(
          {std::filesystem::path(path).stem(), path, time_from_seconds(found.st_ctime)});
  return saved;
}

std::vector<SavedWork> kept_undo_in(const std::vector<NamedHistory>& histories) {
  std::vector<SavedWork> kept;
  for (const NamedHistory& history : histories)
    if (const std::string folder = history.folder + "/" + kVersionsFolder;
        history.ended && path_exists(folder))
      kept.push_back({history.source, folder, *history.ended});
  return kept;
}

}  // namespace hermitfs
