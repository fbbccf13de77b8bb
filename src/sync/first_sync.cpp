#include "sync/first_sync.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <vector>

#include "policy/verdict.h"

namespace hermitfs::sync {
namespace {

// Two clones may have been made under different umasks, so of a mode only the owner's x counts.
bool is_edited_copy(const Both<Node>& now) {
  return now.host.has_content() && now.sandbox.has_content() &&
         (!now.host.same_content(now.sandbox) ||
          ((now.host.mode ^ now.sandbox.mode) & S_IXUSR) != 0);
}

// How the two sides' files and symlinks compare.
struct TreeComparison {
  explicit TreeComparison(const SyncState& sync_state) {
    for (const auto& [path, state] : sync_state.rows()) {
      const auto& [host, sandbox] = state.now;
      host_has_files |= host.has_content();
      if (state.base.left_alone) continue;
      shares_files |= host.has_content() && sandbox.has_content();
      if (is_edited_copy(state.now)) edited.push_back(path);
      if (host.has_content() && sandbox.absent()) only_on_host.push_back(path);
      // Images bring dot-files of their own.
      if (host.absent() && sandbox.has_content() && !path.str().starts_with('.'))
        only_in_sandbox.push_back(path);
    }
  }

  bool host_has_files = false;
  bool shares_files = false;
  std::vector<RelPath> edited;
  std::vector<RelPath> only_on_host;
  std::vector<RelPath> only_in_sandbox;
};

Status refuse_project(const TreeComparison& trees) {
  const bool has_more =
      !trees.only_in_sandbox.empty() && (trees.shares_files || !trees.host_has_files);
  if (trees.edited.empty() && !has_more) return {};
  return Error{
      kHoldsProject,
      fmt::format("the sandbox holds a project already, with files that {} ({}); nothing was "
                  "changed. Give --adopt to bring the sandbox's files into the workspace, or "
                  "--no-adopt to send the workspace's files over them and keep those aside",
                  trees.edited.empty() ? "the workspace lacks" : "differ from the workspace's",
                  name_some(trees.edited.empty() ? trees.only_in_sandbox : trees.edited))};
}

void leave_sandbox_alone(SyncState& sync_state, const std::set<RelPath>& except) {
  for (const auto& [path, state] : sync_state.rows())
    if (!state.now.sandbox.absent() && !except.contains(path))
      sync_state.set_base(path, {.nodes = {.sandbox = state.now.sandbox}, .left_alone = true});
}

// A side that has the ancestor's version counts as unchanged, whatever its file's time.
void set_ancestor(SyncState& sync_state, const RelPath& path, const Node& ancestor) {
  const auto unchanged = [&](const Node& now) {
    return now.same_content(ancestor) && now.mode == ancestor.mode ? now : ancestor;
  };
  const Both<Node>& now = sync_state.at(path).now;
  sync_state.set_base(path,
                      {.nodes = {unchanged(now.host), unchanged(now.sandbox)}, .supplied = true});
}

void adopt_as_newer(SyncState& sync_state, const TreeComparison& trees, Problems& problems) {
  // What comes down now is the user's project, which the wipe guard protects like the host's files.
  for (const auto& [path, state] : sync_state.rows())
    if (state.now.host.absent() && state.now.sandbox.is_syncable() && !state.base.left_alone)
      sync_state.set_base(path, {.supplied = true});
  for (const RelPath& path : trees.edited)
    set_ancestor(sync_state, path, Node(sync_state.at(path).now.host));
  if (!trees.edited.empty())
    problems.announce(fmt::format(
        "where the two sides differ ({}), the sandbox's version counts as the newer one; `hermitfs "
        "undo -- PATH` puts yours in its place, on both sides",
        name_some(trees.edited)));
  if (!trees.only_on_host.empty() && trees.shares_files)
    problems.announce(fmt::format("what only the workspace has ({}) is kept, and goes up",
                                  name_some(trees.only_on_host)));
}

}  // namespace

bool adopt_left_alone(SyncState& sync_state, const FirstSync& first_sync) {
  if (first_sync.policy != FirstSync::Policy::kAdopt || first_sync.project) return false;
  bool found = false;
  for (const auto& [path, state] : sync_state.rows()) {
    if (!state.base.left_alone || !state.now.host.absent()) continue;
    sync_state.set_base(path, {.supplied = true});
    found = true;
  }
  return found;
}

Status set_first_baseline(SyncState& sync_state, const FirstSync& first_sync, Problems& problems) {
  using enum FirstSync::Policy;
  if (first_sync.policy != kAdopt) {
    if (first_sync.policy == kRefuseProject) TRY(refuse_project(TreeComparison(sync_state)));
    leave_sandbox_alone(sync_state, {});
    return {};
  }
  if (first_sync.project) leave_sandbox_alone(sync_state, *first_sync.project);
  const TreeComparison trees(sync_state);
  // An empty workspace is one that waits for the project, and not one in which all was deleted.
  if (!first_sync.ancestors || !trees.host_has_files) {
    adopt_as_newer(sync_state, trees, problems);
    return {};
  }
  for (const auto& [path, ancestor] : *first_sync.ancestors)
    if (ancestor.is_syncable() && sync_state.rows().contains(path) &&
        !sync_state.at(path).base.left_alone)
      set_ancestor(sync_state, path, ancestor);
  return {};
}

}  // namespace hermitfs::sync
