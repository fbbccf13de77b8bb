#pragma once

#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/rel_path.h"
#include "sync/bucket_sums.h"
#include "sync/node.h"

namespace hermitfs::sync {

// The baseline's entry for one path: what each side had when the two last agreed. The two nodes may
// differ, since clocks and filesystems do, and since a folder may have had to stay on one side.
struct BaselineEntry {
  Both<Node> nodes;
  bool supplied = false;  // the host had the content at some time, or adopted it; see is_guarded()
  bool left_alone = false;  // the sandbox had it before the first sync, and the host lacks it
  HERMITFS_FIELDS(nodes, supplied, left_alone)
  bool operator==(const BaselineEntry&) const = default;
};

struct PathState {
  Both<Node> now;
  BaselineEntry base;

  bool changed(Role role) const { return now[role] != base.nodes[role]; }
  bool content_changed(Role role) const { return !now[role].same_content(base.nodes[role]); }
};

using Row = std::pair<const RelPath, PathState>;
using Rows = std::vector<const Row*>;

// All that the host knows of both trees and of their baseline, in memory: one row for each path.
class SyncState {
 public:
  using Table = std::map<RelPath, PathState>;
  struct ByPath {
    bool operator()(const Row* a, const Row* b) const { return a->first < b->first; }
  };

  const Table& rows() const { return rows_; }
  // An empty one for a path that is unknown.
  const PathState& at(const RelPath& path) const;
  std::ranges::subrange<Table::const_iterator> below(const RelPath& folder) const;
  // The rows that have changed since mark_clean(). Only that call invalidates a row.
  const std::set<const Row*, ByPath>& dirty() const { return dirty_; }

  // Loads a stored entry. The sandbox is assumed to be unchanged since.
  void restore(const RelPath& path, const BaselineEntry& entry);
  void observe(Role role, const RelPath& path, const Node& node);
  void set_base(const RelPath& path, const BaselineEntry& entry);
  void mark_clean(const Row& row);
  // The paths whose baseline entries have changed. The caller empties it once they are stored.
  std::vector<RelPath>& unsaved() { return unsaved_; }

  // Notes that new content came down, so that one deletion of the same content counts as a move.
  void note_arrival(const RelPath& path) { arrivals_.insert(&row_for(path)); }
  // The caller empties it once the deletions are allowed.
  std::set<const Row*, ByPath>& arrivals() { return arrivals_; }

  // Resets the sandbox's nodes to the baseline.
  void revert_sandbox();
  // For a new sandbox: forgets the old one's nodes, and the whole baseline.
  void forget_sandbox();
  BucketSums sum_sandbox() const;
  // `own` is from sum_sandbox(). Paths in the buckets that differ are absent until reported.
  void drop_stale(const BucketSums& own, const BucketSums& actual);

  // A file on that side with the same content, among those in the baseline.
  std::optional<RelPath> find_copy(Role role, const Node& file) const;
  // Whether the two sides' names in `folder`, taken together, are those of git's metadata.
  bool is_git_folder(const RelPath& folder) const;
  // A link of the host's, at or below `path`, that could lead out of the workspace.
  std::optional<RelPath> find_escaping_link(const RelPath& path) const;
  // Roughly the memory that all rows take, and that one row takes.
  uint64_t memory() const { return memory_; }
  static uint64_t memory_of(const RelPath& path);

 private:
  Row& row_for(const RelPath& path);
  void assign_base(Row& row, const BaselineEntry& entry);

  Table rows_;
  std::set<const Row*, ByPath> dirty_;
  std::set<const Row*, ByPath> arrivals_;
  std::vector<RelPath> unsaved_;
  std::set<std::pair<uint64_t, const Row*>> by_digest_;
  std::set<std::pair<std::string, std::string>> git_names_;  // folder in lower case, and path
  std::set<RelPath> escaping_links_;
  uint64_t memory_ = 0;
};

}  // namespace hermitfs::sync
