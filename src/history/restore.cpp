#include "history/restore.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <map>
#include <optional>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "history/left_alone.h"
#include "history/versions.h"
#include "sync/index.h"
#include "sync/transfer.h"
#include "tree/tree_walk.h"

namespace hermitfs::history {
namespace {

constexpr size_t kRestoredAtOnce = 4096;

// A seed checks no digests, and a version's bytes may be damaged, or change in the workspace.
class VerifyingSink final : public sync::Sink {
 public:
  explicit VerifyingSink(sync::Sink& next) : next_(next) {}

  Status apply(std::vector<sync::Delta> deltas) override {
    for (const sync::Delta& delta : deltas) {
      if (!has_bytes(delta.wanted)) continue;
      if (delta.first) hasher_ = Hasher();
      hasher_.add_zeros(delta.hole);
      hasher_.add(delta.data);
      if (delta.last && hasher_.digest() != delta.wanted.digest)
        return Error{EIO, fmt::format("{} is damaged in the history, or has changed just now in "
                                      "the workspace",
                                      printable(delta.path.str()))};
    }
    return next_.apply(std::move(deltas));
  }

 private:
  sync::Sink& next_;
  Hasher hasher_;
};

class TreeSender {
 public:
  TreeSender(History& history, const std::shared_ptr<PinnedTree>& workspace, const Rules& rules,
             sync::Sink& sink)
      : history_(history),
        workspace_(workspace),
        rules_(rules),
        sink_(sink),
        versions_(std::make_unique<Versions>(history.store(), workspace)) {
    if (workspace) workspace_index_.emplace(workspace, Rules(), "");
  }

  Result<RestoreGaps> run() {
    // A seed needs RelPath's order, which is not the table's.
    TRY(history_.paths().for_each({}, [this](const RelPath& path, const PathRecord& record) {
      choose(path, record);
      return true;
    }));
    TRY(keep_possible_moves());
    for (const auto& [path, node] : tree_) TRY(add(path, node));
    TRY(flush());
    TRY(history_.tables().transact([this]() -> Status {
      for (const auto& [path, node] : replaced_) TRY(history_.paths().reset(path, node));
      return {};
    }));
    TRY(history_.tables().flush());
    return std::move(gaps_);
  }

 private:
  bool may_go_up(const RelPath& path, const Node& node) const {
    return node.is_syncable() && rules_.judge(path, Rules::type_of(node.file_mode())).goes_up();
  }

  void choose(const RelPath& path, const PathRecord& record) {
    if (record.newest.absent() && !record.hidden_by) {  // a deletion, which may be pending
      deleted_.insert(path);
      return;
    }
    const auto parent = tree_.find(path.parent());
    const bool has_place =
        path.parent().is_root() || (parent != tree_.end() && parent->second.is_folder());
    if (has_place && may_go_up(path, record.newest)) {
      tree_.emplace(path, record.newest);
      if (record.reported().is_unsyncable()) gaps_.outdated.push_back(path);
      return;
    }
    gaps_.had_repository |= path.str() == ".git";
    replaced_.emplace(path, Node());
    // The commits are restored in their own way, and a database has its side files' content.
    if (has_place && path.str() != ".git" && record.reported().kind != sync::Kind::kSideFile)
      gaps_.left_out.push_back(path);
  }

  Result<bool> offer(const RelPath& path, const Node& node) {
    Status offered = versions_->offer(path, path, node);
    if (const auto former = former_names_.find(node.digest);
        !offered && former != former_names_.end())
      offered = versions_->offer(path, former->second, node);
    if (!offered && offered.code() != ENOENT && offered.code() != kDamaged) return offered.error();
    return static_cast<bool>(offered);
  }

  // A file that is lost may be one that the sandbox has moved. If the workspace has the same bytes
  // under a deleted name, they serve. If not, no large file counts as deleted, since a pull would
  // then remove the last trace of the lost one.
  Status keep_possible_moves() {
    if (!workspace_index_) return {};
    Nodes large;
    for (const RelPath& path : deleted_) {
      const Node node = TRY(workspace_index_->examine(path)).node;
      if (!node.is_file() || !has_bytes(node) || !may_go_up(path, node)) continue;
      former_names_.emplace(node.digest, path);
      if (node.size > sync::kMaxStashedFile) large.emplace(path, node);
    }
    if (large.empty()) return {};
    bool is_any_lost = false;
    for (const auto& [path, node] : tree_) {
      if (const auto former = former_names_.find(node.digest); former != former_names_.end())
        large.erase(former->second);
      else if (has_bytes(node) && !workspace_->stat(path))
        is_any_lost |= TRY(history_.store().find_anywhere(path, node)) == 0;
    }
    if (!is_any_lost) return {};
    for (const auto& [path, node] : large) {
      for (RelPath above = path; !above.is_root() && !tree_.contains(above); above = above.parent())
        replaced_.emplace(above, Node());
      gaps_.undeleted.push_back(path);
    }
    return {};
  }

  // Absent if the workspace has nothing there that may go up.
  Result<Node> offer_from_workspace(const RelPath& path) {
    if (!workspace_index_) return Node();
    const Node node = TRY(workspace_index_->examine(path)).node;
    if (!node.has_content() || !may_go_up(path, node)) return Node();
    return TRY(offer(path, node)) ? node : Node();
  }

  Status add(const RelPath& path, Node node) {
    TRY(InterruptScope::check());
    if (has_bytes(node) && !TRY(offer(path, node))) {
      gaps_.lost.push_back(path);
      node = TRY(offer_from_workspace(path));
      replaced_.emplace(path, node);
      if (node.absent()) return {};
    }
    if (!node.is_file()) node.mtime_ns = now_ns_;
    items_.push_back({.delta = {.path = path, .wanted = node}, .origin = path});
    return items_.size() < kRestoredAtOnce ? Status() : flush();
  }

  Status flush() {
    TRY(sync::transfer(*versions_, sink_, items_, {}));
    items_.clear();
    versions_ = std::make_unique<Versions>(history_.store(), workspace_);
    return {};
  }

  History& history_;
  const std::shared_ptr<PinnedTree> workspace_;
  const Rules& rules_;
  VerifyingSink sink_;
  const int64_t now_ns_ = wall_clock_ns();
  std::optional<sync::Index> workspace_index_;
  std::unique_ptr<Versions> versions_;  // of items_
  std::vector<sync::TransferItem> items_;
  Nodes tree_;
  PathSet deleted_;
  std::map<Digest, RelPath> former_names_;  // the workspace's files among those
  Nodes replaced_;  // what the new sandbox has in place of the newest version
  RestoreGaps gaps_;
};

}  // namespace

Status copy_history(const std::string& from, const std::string& to) {
  const std::unique_ptr<History> original = TRY(History::open(from));
  const std::string draft = to + ".draft";
  TRY(remove_tree(draft));
  TRY(make_private_folder(draft));
  const std::string path = History::tables_in(draft);
  const UniqueFd file =
      TRY(own_fd(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), printable(path)));
  TRY(original->tables().query("VACUUM INTO CAST(? AS TEXT)", {path},
                               [](const Tables::Row&) { return Status(); }));
  TRY(check_call(::fsync(file.get()), printable(path)));
  TRY(remove_tree(to));
  return check_call(::rename(draft.c_str(), to.c_str()), printable(to));
}

Status change_workspace(History& history, const std::string& folder, bool mirrored) {
  return history.tables().transact([&]() -> Status {
    const Place place = TRY(history.set_workspace(folder, mirrored)).id;
    if (!mirrored) TRY(LeftAlone::hand_over(history, place));
    return history.tables().run("UPDATE places SET mirrored = (id = ? AND ?)", {place, mirrored});
  });
}

Result<Nodes> bases_in(History& history, Place place) {
  Nodes bases = TRY(history.paths().pending(place));
  TRY(history.paths().for_each({}, [&](const RelPath& path, const PathRecord& record) {
    if (record.is_out_of_sight())
      bases.erase(path);
    else
      bases.try_emplace(path, record.newest);
    return true;
  }));
  return bases;
}

Result<PathSet> restored_project(History& history) {
  const PathSet left_alone = TRY(LeftAlone::load(history));
  PathSet project;
  TRY(history.paths().for_each({}, [&](const RelPath& path, const PathRecord& record) {
    if (record.newest.is_syncable() && !is_within(left_alone, path)) project.insert(path);
    return true;
  }));
  return project;
}

Result<RestoreGaps> send_newest_tree(History& history, const std::shared_ptr<PinnedTree>& workspace,
                                     const Rules& rules, sync::Sink& sink) {
  return TreeSender(history, workspace, rules, sink).run();
}

}  // namespace hermitfs::history
