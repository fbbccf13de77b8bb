#include "backends/mirror_manifest.h"

#include <fcntl.h>

#include "base/interrupt.h"
#include "base/io.h"
#include "remote/seed_manifest.h"
#include "sync/baseline.h"
#include "tree/pinned_tree.h"

namespace hermitfs {
namespace {

constexpr size_t kEntriesPerBatch = 256;

std::optional<ManifestEntry> entry_for_node(const RelPath& path, const sync::Node& node) {
  const uint32_t mode = node.mode;
  if (node.is_folder()) return ManifestEntry{path, S_IFDIR | mode, 0, Digest::of("")};
  if (node.is_symlink()) return ManifestEntry{path, S_IFLNK | ACCESSPERMS, node.size, node.digest};
  if (node.is_file()) return ManifestEntry{path, S_IFREG | mode, node.size, node.digest};
  return std::nullopt;
}

Status list_kept(const sync::Ledger& ledger, PinnedTree& workspace, ManifestWriter& manifest) {
  std::vector<ManifestEntry> batch;
  for (const auto& [path, row] : ledger.rows()) {
    TRY(InterruptScope::check());
    if (path.is_root()) continue;
    if (auto entry = entry_for_node(path, row.agreed.nodes.sandbox);
        entry && has_copy_of(workspace, *entry))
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
