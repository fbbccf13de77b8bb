#include "sandbox/rescue_base.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include "base/blocks.h"
#include "base/damage.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "policy/symlink_rule.h"
#include "sandbox/recorded_settings.h"
#include "sync/baseline.h"
#include "tree/pinned_tree.h"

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

}  // namespace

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
  // These are about to become the only copies.
  const UniqueFd root = TRY((*workspace)->open_fd({}, O_RDONLY | O_DIRECTORY));
  TRY(flush_filesystem(root.get()));
  return base;
}

}  // namespace hermitfs
