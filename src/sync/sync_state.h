#pragma once

#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/rel_path.h"
#include "sync/node.h"
#include "sync/summary.h"

namespace hermitfs::sync {

// The baseline's entry for one path: how each side stood when the two last agreed. They may differ,
// since clocks and filesystems do, and since a folder may have had to stay on one side.
struct Agreement {
  Both<Node> nodes;
  bool supplied = false;  // its content was the host's at some time
  bool foreign = false;   // the sandbox had it before the first sync, and the host lacks it
  HERMITFS_FIELDS(nodes, supplied, foreign)
  bool operator==(const Agreement&) const = default;
};

struct Row {
  Both<Node> now;
  Agreement agreed;

  bool changed(Role role) const { return now[role] != agreed.nodes[role]; }
  bool content_changed(Role role) const { return !now[role].same_content(agreed.nodes[role]); }
};

// All that the host knows of both trees and of their baseline, in memory.
class SyncState {
 public:
  using Rows = std::map<RelPath, Row>;
  using Line = Rows::value_type;
  using Lines = std::vector<const Line*>;
  struct ByPath {
    bool operator()(const Line* a, const Line* b) const { return a->first < b->first; }
  };

  const Rows& rows() const { return rows_; }
  // An empty one for a path that is unknown.
  const Row& at(const RelPath& path) const;
  std::ranges::subrange<Rows::const_iterator> below(const RelPath& folder) const;
  // The lines that have changed since they were last closed. A line lasts until it is closed.
  const std::set<const Line*, ByPath>& open() const { return open_; }

  // From the baseline's store. The sandbox is taken to be as it was.
  void restore(const RelPath& path, const Agreement& agreement);
  void observe(Role role, const RelPath& path, const Node& node);
  void agree(const RelPath& path, const Agreement& agreement);
  void close(const Line& line);
  // Those whose agreements have changed. The caller empties it once they are stored.
  std::vector<RelPath>& unsaved() { return unsaved_; }

  // New content has come down. One deletion of the same content is then only a move.
  void note_arrival(const RelPath& path) { arrivals_.insert(&line_for(path)); }
  // The caller empties it once the deletions are through.
  std::set<const Line*, ByPath>& arrivals() { return arrivals_; }
  const std::set<const Line*, ByPath>& arrivals() const { return arrivals_; }

  // Forgets what the sandbox has said since the last agreements.
  void revert_sandbox();
  // For a new sandbox: forgets the old one, and every agreement with it.
  void forget_sandbox();
  Summary summarise_sandbox() const;
  // Where `own`, from summarise_sandbox(), differs from `actual`, paths are absent until observed.
  void drop_stale(const Summary& own, const Summary& actual);

  // A file on that side with the same content, among those agreed on.
  std::optional<RelPath> find_copy(Role role, const Node& file) const;
  // Whether the two sides' names in `folder`, taken together, are those of git's metadata.
  bool is_git_folder(const RelPath& folder) const;
  // A link of the host's, at or below `path`, that could lead out of the workspace.
  std::optional<RelPath> way_out_of(const RelPath& path) const;
  // Roughly the memory that its lines take, and that one line does.
  uint64_t weight() const { return weight_; }
  static uint64_t weight_of(const RelPath& path);

 private:
  Line& line_for(const RelPath& path);
  void set_agreement(Line& line, const Agreement& agreement);

  Rows rows_;
  std::set<const Line*, ByPath> open_;
  std::set<const Line*, ByPath> arrivals_;
  std::vector<RelPath> unsaved_;
  std::set<std::pair<uint64_t, const Line*>> by_digest_;
  std::set<std::pair<std::string, std::string>> git_names_;  // folder in lower case, and path
  std::set<RelPath> ways_out_;
  uint64_t weight_ = 0;
};

}  // namespace hermitfs::sync
