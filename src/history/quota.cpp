// The part of History that stores versions within the quota.

#include <fmt/format.h>
#include <sys/statvfs.h>

#include <array>

#include "history/history.h"
#include "policy/symlink_rule.h"
#include "sync/content.h"
#include "sync/index.h"

namespace hermitfs::history {
namespace {

// The history leaves free a twentieth of its disk, or this much if that is less.
constexpr uint64_t kDiskReserve = uint64_t{256} << 20;
constexpr uint64_t kDiskReserveShare = 20;
// Eviction frees this share of the quota beyond what is needed, so that it is rare.
constexpr uint64_t kEvictionShare = 16;
// A path's record, its base and its entry, each with the path.
constexpr uint64_t kBytesPerRecordedPath = 320;

// In the order in which they give way.
enum class Rank { kIntermediate, kCopy, kEarlierOwn, kStays };

Rank rank_of(const StoredContent& content, const PathRecord& record, const Node& base) {
  if (content.is(record.newest) && !record.hidden_by)
    return content.is(base) ? Rank::kCopy : Rank::kStays;
  if (content.is(record.own())) return content.is(base) ? Rank::kCopy : Rank::kStays;
  if (content.is(base)) return Rank::kCopy;
  return content.label.own ? Rank::kEarlierOwn : Rank::kIntermediate;
}

// Tells whether the workspace still has a version, since its owner may have edited the file.
class WorkspaceFiles {
 public:
  explicit WorkspaceFiles(const std::optional<PlaceRecord>& place) {
    if (place) tree_ = PinnedTree::pin(place->folder).value_or(nullptr);
    if (tree_) index_.emplace(tree_, Rules(), "");
  }

  bool has(const StoredContent& content) {
    if (!tree_) return false;
    const Result<Attr> attr = tree_->stat(content.label.path);
    if (!attr || (attr->is_file() && attr->size != content.size)) return false;
    const auto present = index_->examine(content.label.path);
    return present && content.is(present->node);
  }

 private:
  std::shared_ptr<PinnedTree> tree_;
  std::optional<sync::Index> index_;
};

Status check_disk(const std::string& folder, uint64_t bytes) {
  struct statvfs disk {};
  if (::statvfs(folder.c_str(), &disk) != 0 || disk.f_blocks == 0) return {};
  const uint64_t reserve =
      std::min(kDiskReserve, disk.f_blocks * disk.f_frsize / kDiskReserveShare);
  if (bytes + reserve <= disk.f_bavail * disk.f_frsize) return {};
  return os_error("the history would fill its disk", ENOSPC);
}

}  // namespace

Error History::over_quota() const {
  return {EDQUOT, fmt::format("it does not fit what is left of the history's {} MiB; mount with a "
                              "larger --undo-quota",
                              quota_ >> 20)};
}

Status History::check_room(uint64_t bytes) const {
  return bytes <= quota_ ? Status() : over_quota();
}

ContentWriter::MakeRoom History::room_for(Need need) {
  return [this, need](uint64_t bytes) -> Status {
    TRY(make_room(bytes, need));
    return check_disk(folder_, bytes);
  };
}

Status History::make_room_for(const Nodes& nodes) {
  uint64_t bytes = 0;
  for (const auto& [path, node] : nodes) bytes += kBytesPerRecordedPath + 4 * path.str().size();
  return bytes == 0 ? Status() : make_room(bytes, Need::kKept);
}

Status History::make_room(uint64_t bytes, Need need) {
  const uint64_t limit = need == Need::kCopy     ? quota_ / 2
                         : need == Need::kNewest ? quota_ - quota_ / 8
                                                 : quota_;
  const auto fits = [&]() -> Result<bool> { return TRY(tables_->used_bytes()) + bytes <= limit; };
  if (TRY(fits())) return {};
  if (need == Need::kCopy || bytes > limit || Clock::now() < next_eviction_.load())
    return over_quota();

  const auto start = Clock::now();
  const uint64_t needed = limit - bytes;
  TRY(store_.erase_abandoned());
  TRY(evict(needed - std::min(needed, quota_ / kEvictionShare), true));
  // Where entries are what fills the quota, the older half of the steps goes.
  const int64_t entries = TRY(tables_->number("SELECT count(*) FROM entries"));
  if (!TRY(fits()) && entries * kBytesPerRecordedPath > quota_ / 4) {
    const int64_t latest = TRY(steps_.latest_number());
    TRY(trim_steps((latest - TRY(settings()).trimmed) / 2));
  }
  if (!TRY(fits())) TRY(evict(needed - std::min(needed, quota_ / kEvictionShare), false));
  if (TRY(fits())) return {};
  const auto now = Clock::now();
  if (now - start > 100ms) next_eviction_ = now + 10 * (now - start);
  return over_quota();
}

Status History::evict(uint64_t goal, bool only_intermediate) {
  return tables_->transact([&]() -> Status {
    const int64_t latest = TRY(steps_.latest_number());
    const std::optional<PlaceRecord> place = TRY(workspace());
    std::array<std::vector<StoredContent>, static_cast<size_t>(Rank::kStays) + 1> ranks;
    for (const StoredContent& content : TRY(store_.list())) {
      if (content.label.used > latest) continue;
      const PathRecord record = TRY(paths_.at(content.label.path));
      const Node base = place ? TRY(paths_.base(place->id, content.label.path)) : record.newest;
      ranks[static_cast<size_t>(rank_of(content, record, base))].push_back(content);
    }
    const Rank last = only_intermediate ? Rank::kIntermediate : Rank::kEarlierOwn;
    WorkspaceFiles files(place);
    for (size_t rank = 0; rank <= static_cast<size_t>(last); ++rank) {
      for (const StoredContent& content : ranks[rank]) {
        if (TRY(tables_->used_bytes()) <= goal) return {};
        // That takes reading the file, so it is asked only of those that are about to go.
        if (rank != static_cast<size_t>(Rank::kCopy) || files.has(content))
          TRY(store_.erase(content.id));
        else if (!content.is(TRY(paths_.at(content.label.path)).reported()))
          ranks[static_cast<size_t>(Rank::kEarlierOwn)].push_back(content);
      }
    }
    return {};
  });
}

// The entry that replaced the host's last own version of a path stays, since undo finds that
// version by it.
Status History::trim_steps(int64_t count) {
  return tables_->transact([&]() -> Status {
    int64_t trimmed = TRY(settings()).trimmed;
    for (const Step& step : TRY(steps_.after(trimmed, count))) {
      for (const StepEntry& entry : TRY(steps_.entries(step.id))) {
        const PathRecord record = TRY(paths_.at(entry.path));
        if (!record.own_version || !has_bytes(entry.before) ||
            !entry.before.same_content(record.own()) || entry.undone_by != 0)
          TRY(steps_.erase_entry(entry.id));
      }
      TRY(steps_.erase_if_empty(step.id));
      trimmed = step.number;
    }
    return change_settings([&](HistorySettings& settings) { settings.trimmed = trimmed; });
  });
}

Result<ContentLabel> History::label_for_next_step(const RelPath& path) {
  return ContentLabel{.path = path, .used = TRY(steps_.latest_number()) + 1};
}

Status History::keep(PinnedTree& tree, const RelPath& path, const Node& node, bool is_own) {
  if (!has_bytes(node)) return {};
  ContentLabel label = TRY(label_for_next_step(path));
  label.own = is_own || TRY(paths_.at(path)).own().same_content(node);
  const std::optional<StoredContent> stored = TRY(store_.find(path, node));
  if (stored) TRY(store_.relabel(stored->id, label.own, label.used));
  if (!stored || !stored->label.from_host) {
    const Attr attr = TRY(tree.stat(path));
    TRY(check_room(std::min(node.size, sync::stored_size(attr))));
    ContentWriter writer(store_, room_for(Need::kKept));
    Status written = write_from_tree(writer, std::move(label), tree, node);
    if (written) written = writer.flush();
    if (!written && (!stored || written.code() != EDQUOT)) return written;
  }
  return is_own ? paths_.set_own(path, node) : Status();
}

Status write_from_tree(ContentWriter& writer, ContentLabel label, PinnedTree& tree,
                       const Node& node) {
  const RelPath path = label.path;
  label.from_host = true;
  if (node.is_symlink()) {
    const std::string target = TRY(tree.stat(path)).target;
    writer.begin(std::move(label), node.size);
    TRY(writer.add(contained_target(path, target, tree.root_path()).value_or(target)));
    return writer.end(node);
  }
  const sync::Content content = TRY(sync::Content::open(tree, path));
  writer.begin(std::move(label), node.size);
  TRY(content.for_each(
      0, node.size, [&](std::string_view block) { return writer.add(block); },
      [&](uint64_t hole) { return writer.add_hole(hole); }));
  return writer.end(node);
}

}  // namespace hermitfs::history
