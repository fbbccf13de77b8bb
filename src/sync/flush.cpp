#include "sync/flush.h"

#include <fcntl.h>

#include <set>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs::sync {
namespace {

// Linux 6.8's STATX_MNT_ID_UNIQUE. An older kernel leaves it out of its answer.
constexpr unsigned kUniqueMountId = 0x4000;

Status flush_filesystems(PinnedTree& tree, const std::vector<RelPath>& folders) {
  for (const RelPath& folder : folders) {
    const Result<UniqueFd> file = tree.open_fd(folder, O_RDONLY | O_DIRECTORY);
    if (file || folder.is_root()) TRY(file ? flush_filesystem(file->get()) : file.error());
  }
  return {};
}

}  // namespace

Status flush_paths(PinnedTree& tree, const std::vector<RelPath>& paths,
                   const std::vector<RelPath>& filesystems) {
  if (paths.size() > kMaxPathsToFlush) return flush_filesystems(tree, filesystems);
  std::set<RelPath> all(paths.begin(), paths.end());
  for (const RelPath& path : paths) all.insert(path.parent());
  for (const RelPath& path : all) {
    const Result<Attr> attr = tree.stat(path);
    if (attr.code() == ESTALE) return attr.error();
    if (!attr || (!attr->is_file() && !attr->is_folder())) continue;
    const Result<UniqueFd> file = tree.open_fd(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    if (file.code() == EACCES) return flush_filesystems(tree, filesystems);
    // EINVAL is from a filesystem that has nothing to flush.
    if (file && ::fsync(file->get()) != 0 && errno != EINVAL && errno != EROFS)
      return os_error(printable(path.str()));
  }
  return {};
}

std::string boot_of(PinnedTree& tree) {
  std::string boot = read_boot_id().value_or("unknown");
  const Result<UniqueFd> root = tree.open_fd({}, O_PATH);
  struct statx facts {};
  if (root && ::statx(root->get(), "", AT_EMPTY_PATH, kUniqueMountId, &facts) == 0 &&
      (facts.stx_mask & kUniqueMountId) != 0)
    boot += ' ' + std::to_string(facts.stx_mnt_id);
  return boot;
}

}  // namespace hermitfs::sync
