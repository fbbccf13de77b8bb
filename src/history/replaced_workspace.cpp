#include "history/replaced_workspace.h"

#include <string>

#include "sync/index.h"

namespace hermitfs::history {
namespace {

struct WorkspaceIdentity {
  std::string path;
  FileId root;
  FileId repository;  // zero unless .git is a folder
  HERMITFS_FIELDS(path, root, repository)
  bool operator==(const WorkspaceIdentity&) const = default;
};

WorkspaceIdentity identify_workspace(PinnedTree& workspace) {
  WorkspaceIdentity identity{workspace.root_path(), workspace.root_id()};
  if (const Result<Attr> git = workspace.stat(*RelPath::parse(".git")); git && git->is_folder())
    identity.repository = {0, git->id.inode, git->id.birth_ns};
  return identity;
}

}  // namespace

Result<bool> is_replaced(History& history, PinnedTree& workspace) {
  const auto before = TRY(history.annex<WorkspaceIdentity>(History::Annex::kWorkspace));
  const WorkspaceIdentity now = identify_workspace(workspace);
  const bool has_both = before.repository != FileId() && now.repository != FileId();
  return before.path == now.path &&
         (before.root != now.root || (has_both && before.repository != now.repository));
}

Status remember_workspace(History& history, PinnedTree& workspace) {
  const auto before = TRY(history.annex<WorkspaceIdentity>(History::Annex::kWorkspace));
  const WorkspaceIdentity now = identify_workspace(workspace);
  return before == now ? Status() : history.set_annex(History::Annex::kWorkspace, now);
}

Status reset_bases(History& history, Place place, const std::shared_ptr<PinnedTree>& workspace) {
  Paths& paths = history.paths();
  sync::Index index(workspace, Rules(), "");
  Nodes seeded;
  TRY(paths.for_each({}, [&](const RelPath& path, const PathRecord& record) -> Result<bool> {
    const Node base = TRY(paths.base(place, path));
    if (same_version(base, record.seeded())) return true;
    const Node present = TRY(index.examine(path)).node;
    if (!present.same_content(base)) seeded.emplace(path, record.seeded());
    return true;
  }));
  return history.tables().transact([&]() -> Status {
    for (const auto& [path, node] : seeded) TRY(paths.set_base(place, path, node));
    return {};
  });
}

}  // namespace hermitfs::history
