#include "sync/undo.h"

#include <fcntl.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/blocks.h"
#include "base/io.h"
#include "base/text.h"
#include "sync/apply.h"

namespace hermitfs::sync {
namespace {

bool alike(const Node& a, const Node& b) { return a.same_content(b) && a.mode == b.mode; }

// Walks through steps from the latest change back.
class Rewinder {
 public:
  Rewinder(UndoLog& log, Index& host, Remarks& remarks)
      : log_(log), host_(host), applier_(host, nullptr), remarks_(remarks) {}

  Status rewind(uint64_t step) {
    const std::vector<UndoLog::Entry> entries = TRY(log_.entries(step));
    std::vector<uint64_t> spared;
    for (const UndoLog::Entry& entry : std::views::reverse(entries)) {
      held_deletions_ |= entry.held_deletions;
      if (entry.path.is_root()) continue;
      had_changes_ = true;
      synced_[entry.path].push_back(entry.after);
      if (entry.passing) continue;
      const Status given = give_back(step, entry);
      synced_.erase(entry.path);
      if (given) continue;
      if (given.code() != kRaced)
        return given.error().within("cannot undo the change to " + printable(entry.path.str()));
      explain_skip(step, entry);
      if (entry.file != 0) spared.push_back(entry.file);
    }
    std::ranges::sort(spared);
    log_.retire(step, spared);
    return {};
  }

  Undone result() const { return {restored_.size(), had_changes_, held_deletions_}; }

 private:
  // kRaced if the host has changed the path since.
  Status give_back(uint64_t step, const UndoLog::Entry& entry) {
    const Node present = TRY(host_.examine(entry.path)).node;
    if (present == entry.before) return {};
    const auto is_present = [&](const Node& node) { return alike(node, present); };
    if (std::ranges::none_of(synced_[entry.path], is_present)) return Error{kRaced, "edited since"};

    Step change{.path = entry.path, .expected = present, .wanted = entry.before};
    if (entry.file != 0) {
      TRY(feed(log_.file_path(step, entry.file), change));
    } else if (entry.before.is_symlink()) {
      change.data = entry.target;
      change.wanted.size = entry.target.size();
      change.wanted.digest = Digest::of(entry.target);
    }
    TRY(*applier_.apply(change));
    restored_.insert(entry.path);
    return {};
  }

  // Applies all of a kept file but for the last, empty step, which `change` becomes.
  Status feed(const std::string& path, Step& change) {
    const UniqueFd file = TRY(own_fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC), path));
    // A program that had the file open may have written to it since it was kept.
    change.wanted.size = TRY(host_.tree().stat_fd(file.get())).size;
    change.wanted.digest = TRY(digest_file(file.get(), change.wanted.size));
    change.last = false;
    TRY(for_each_block(file.get(), 0, change.wanted.size, [&](std::string_view block) {
      change.data = block;
      applier_.apply(change);
      change.first = false;
      return Status();
    }));
    change.data.clear();
    change.last = true;
    return {};
  }

  void explain_skip(uint64_t step, const UndoLog::Entry& entry) {
    if (!entry.before.has_content() && !entry.after.has_content()) return;
    std::string line = "not undone: " + printable(entry.path.str()) + ": it has changed since";
    if (entry.file != 0)
      line += "; its earlier content is in " + printable(log_.file_path(step, entry.file));
    remarks_.announce(std::move(line));
  }

  UndoLog& log_;
  Index& host_;
  Applier applier_;
  Remarks& remarks_;
  // What a sync may have left at a path. A crash can come between an entry and its change.
  std::unordered_map<RelPath, std::vector<Node>> synced_;
  std::set<RelPath> restored_;
  bool had_changes_ = false;
  bool held_deletions_ = false;
};

}  // namespace

Result<Undone> undo_latest(UndoLog& log, Index& host, Remarks& remarks) {
  const std::vector<uint64_t> steps = TRY(log.latest_steps());
  if (steps.empty()) return Error{ENOENT, "there is nothing to undo"};
  Rewinder rewinder(log, host, remarks);
  for (const uint64_t step : steps) TRY(rewinder.rewind(step));
  return rewinder.result();
}

}  // namespace hermitfs::sync
