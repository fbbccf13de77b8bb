#include "backends/mirror_manifest.h"

#include <fcntl.h>

#include "base/blocks.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "remote/seed_manifest.h"
#include "sync/baseline.h"
#include "tree/pinned_tree.h"
#include "tree/symlink_rule.h"

namespace hermitfs {
namespace {

constexpr size_t kEntriesPerBatch = 256;

// Nothing unless the workspace has the content of `agreed` now. Every file is read, since a size
// and a time can outlast the content in a power cut.
std::optional<ManifestEntry> entry_if_kept(PinnedTree& workspace, const RelPath& path,
                                           const sync::Node& agreed) {
  const Result<Attr> attr = workspace.stat(path);
  if (!attr) return std::nullopt;
  const uint32_t type = attr->mode & S_IFMT;
  if (agreed.is_folder() && attr->is_folder())
    return ManifestEntry{path, type | agreed.mode, 0, Digest::of("")};

  Result<Digest> digest = Error{ENOENT};
  if (agreed.is_symlink() && attr->is_symlink()) {
    const auto target = contained_target(path, attr->target, workspace.root_path());
    if (target) digest = Digest::of(*target);
  } else if (agreed.is_file() && attr->is_file() && attr->size == agreed.size) {
    const Result<UniqueFd> file = workspace.open_fd(path, O_RDONLY | O_NONBLOCK);
    if (file) digest = digest_file(file->get(), agreed.size);
  }
  if (!digest || *digest != agreed.digest) return std::nullopt;
  const uint32_t permissions = agreed.is_symlink() ? ACCESSPERMS : agreed.mode;
  return ManifestEntry{path, type | permissions, agreed.size, agreed.digest};
}

Status list_kept(const sync::Ledger& ledger, PinnedTree& workspace, ManifestWriter& manifest) {
  std::vector<ManifestEntry> batch;
  for (const auto& [path, row] : ledger.rows()) {
    TRY(InterruptScope::check());
    if (path.is_root()) continue;
    if (auto entry = entry_if_kept(workspace, path, row.agreed.nodes.sandbox))
      batch.push_back(std::move(*entry));
    if (batch.size() == kEntriesPerBatch) TRY(manifest.add_entries(std::exchange(batch, {})));
  }
  TRY(manifest.add_entries(std::move(batch)));
  // These are about to become the only copies.
  const UniqueFd root = TRY(workspace.open_fd({}, O_RDONLY | O_DIRECTORY));
  return flush_filesystem(root.get());
}

}  // namespace

Status write_mirror_manifest(const std::string& baseline_path, const std::string& workspace,
                             const std::string& manifest_path) {
  ManifestWriter manifest = TRY(ManifestWriter::create(manifest_path));
  const auto tree = PinnedTree::pin(workspace);
  sync::Ledger ledger;
  if (tree && ::access(baseline_path.c_str(), F_OK) == 0 &&
      sync::Baseline::open(baseline_path, ledger))
    TRY(list_kept(ledger, **tree, manifest));
  return manifest.publish();
}

}  // namespace hermitfs
