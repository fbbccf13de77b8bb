#include "sync/undo.h"

#include <fcntl.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/blocks.h"
#include "base/damage.h"
#include "base/io.h"
#include "base/text.h"
#include "sync/apply.h"
#include "sync/reconcile.h"

namespace hermitfs::sync {
namespace {

// Format 1 has other digests for files past this size, if they hold long runs of zeros.
constexpr uint64_t kLargestPlainDigest = 64 << 20;

bool alike(const Node& a, const Node& b) {
  const bool same_large_file = a.is_file() && b.is_file() && a.size > kLargestPlainDigest &&
                               a.size == b.size && a.mtime_ns == b.mtime_ns;
  return (a.same_content(b) || same_large_file) && a.mode == b.mode;
}

// Undoes steps, from the latest change back.
class Rewinder {
 public:
  Rewinder(UndoLog& log, Index& host, Problems& problems)
      : log_(log), host_(host), applier_(host, nullptr), problems_(problems) {}

  Status rewind(uint64_t step) {
    bool is_whole = true;
    const std::vector<UndoLog::Entry> entries = TRY(log_.entries(step, &is_whole));
    // A kept file is deleted only once it is back in the tree.
    const std::vector<uint64_t> files = log_.files(step);
    std::set<uint64_t> unnamed(files.begin(), files.end());
    std::vector<uint64_t> spared;
    for (const UndoLog::Entry& entry : std::views::reverse(entries)) {
      undone_.held_deletions |= entry.held_deletions;
      if (entry.path.is_root()) continue;
      undone_.had_changes = true;
      unnamed.erase(entry.file);
      synced_[entry.path].push_back(entry.after);
      if (entry.intermediate) continue;
      const Status restored = restore(step, entry);
      synced_.erase(entry.path);
      if (restored) continue;
      if (restored.code() != kRaced && restored.code() != kDamaged)
        return restored.error().within("cannot undo the change to " + printable(entry.path.str()));
      explain_skip(step, entry, restored.code());
      if (entry.file != 0) spared.push_back(entry.file);
    }
    if (!is_whole || !unnamed.empty()) explain_damage(step, !unnamed.empty());
    spared.insert(spared.end(), unnamed.begin(), unnamed.end());
    std::ranges::sort(spared);
    log_.retire(step, spared);
    return {};
  }

  Undone result() {
    undone_.paths = restored_.size();
    return undone_;
  }

 private:
  // kRaced if the host has changed the path since, and kDamaged if the kept file has changed.
  Status restore(uint64_t step, const UndoLog::Entry& entry) {
    const Node present = TRY(host_.rescan(entry.path)).node;
    if (present == entry.before) return {};
    if (present.kind == Kind::kBusyDatabase) return in_transaction();
    const auto is_present = [&](const Node& node) { return alike(node, present); };
    if (std::ranges::none_of(synced_[entry.path], is_present)) return changed_meanwhile();

    Delta delta{.path = entry.path, .expected = present, .wanted = entry.before};
    if (entry.file != 0) {
      TRY(apply_kept_file(log_.file_path(step, entry.file), entry.kept_as_is, delta));
    } else if (entry.appended) {
      delta.reuse = {.path = entry.path, .length = entry.before.size};
    } else if (entry.before.is_symlink()) {
      delta.data = entry.target;
      delta.wanted.size = entry.target.size();
      delta.wanted.digest = Digest::of(entry.target);
    }
    Outcome outcome = applier_.apply(delta).value_or(Outcome());
    if (outcome.code != 0) return Error{outcome.code, std::move(outcome.message)};
    if (entry.owner) restore_owner(entry.path, *entry.owner);
    restored_.insert(entry.path);
    if (loses_content({.now = {entry.before, entry.after}})) ++undone_.recovered;
    return {};
  }

  // Applies a kept file's content, all but the last, empty delta, which `delta` becomes.
  Status apply_kept_file(const std::string& path, bool kept_as_is, Delta& delta) {
    const Error damaged{kDamaged, printable(path) + " is damaged"};
    Result<UniqueFd> opened = own_fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC), path);
    if (opened.code() == ENOENT) return damaged;
    const UniqueFd file = TRY(std::move(opened));
    // Format 1 kept files that were still open, and so may have been written to since.
    const Node recorded = delta.wanted;
    delta.wanted.size = TRY(host_.tree().stat_fd(file.get())).size;
    delta.wanted.digest = TRY(digest_file(file.get(), delta.wanted.size));
    if (kept_as_is ? !delta.wanted.same_content(recorded) : delta.wanted.size < recorded.size)
      return damaged;

    delta.last = false;
    delta.hole_bytes = delta.wanted.size - stored_size(TRY(host_.tree().stat_fd(file.get())));
    const auto add = [&](std::string_view data, uint64_t hole) {
      delta.data = data;
      delta.hole = hole;
      applier_.apply(delta, file.get());
      delta.first = false;
      return Status();
    };
    TRY(add({}, 0));
    TRY(for_each_block(
        file.get(), 0, delta.wanted.size, [&](std::string_view block) { return add(block, 0); },
        [&](uint64_t hole) { return add({}, hole); }));
    delta.data.clear();
    delta.hole = 0;
    delta.last = true;
    return {};
  }

  // As far as this user may.
  void restore_owner(const RelPath& path, const UndoLog::Owner& owner) {
    const Result<UniqueFd> file = host_.tree().open_fd(path, O_PATH);
    if (file && ::fchownat(file->get(), "", owner.user, owner.group, AT_EMPTY_PATH) != 0)
      std::ignore = ::fchownat(file->get(), "", -1, owner.group, AT_EMPTY_PATH);
  }

  void explain_skip(uint64_t step, const UndoLog::Entry& entry, int code) {
    if (!entry.before.has_content() && !entry.after.has_content()) return;
    const std::string kept = printable(log_.file_path(step, entry.file));
    std::string line = "not undone: " + printable(entry.path.str()) + ": ";
    if (code == kDamaged)
      line += "the copy that was kept of it is damaged or missing: " + kept;
    else
      line += entry.file == 0 ? "it has changed since"
                              : "it has changed since; its earlier content is in " + kept;
    problems_.announce(std::move(line));
  }

  void explain_damage(uint64_t step, bool has_files) {
    undone_.had_changes = true;
    std::string line = "the log of this step is cut short or damaged, so only a part was undone";
    if (has_files)
      line += "; the earlier contents that it does not name stay in " +
              printable(log_.step_folder(step));
    problems_.announce(std::move(line));
  }

  UndoLog& log_;
  Index& host_;
  Applier applier_;
  Problems& problems_;
  // What a sync may have left at a path. A crash can come between an entry and its delta.
  std::unordered_map<RelPath, std::vector<Node>> synced_;
  std::set<RelPath> restored_;
  Undone undone_;
};

}  // namespace

Result<Undone> undo_latest(UndoLog& log, Index& host, Problems& problems) {
  const std::vector<uint64_t> steps = TRY(log.latest_steps());
  if (steps.empty()) return Error{ENOENT, "there is nothing to undo"};
  Rewinder rewinder(log, host, problems);
  for (const uint64_t step : steps) TRY(rewinder.rewind(step));
  return rewinder.result();
}

Result<bool> latest_step_held(UndoLog& log) {
  for (const uint64_t step : TRY(log.latest_steps()))
    if (std::ranges::any_of(TRY(log.entries(step)), &UndoLog::Entry::held_deletions)) return true;
  return false;
}

}  // namespace hermitfs::sync
