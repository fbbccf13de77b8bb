#include "sync/replica.h"

#include "policy/symlink_rule.h"
#include "sync/flush.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kUpdatesPerReport = 4096;
constexpr size_t kPathBytesPerReport = 512 << 10;
constexpr size_t kMaxUpdatesWithContent = 64;
constexpr size_t kMaxPostponed = 8;

}  // namespace

Status Replica::scan(ScanMode scan_mode, std::vector<RelPath> rehash) {
  reading_.reset();
  for (const RelPath& path : rehash) index_.invalidate(path);
  return index_.refresh(scan_mode);
}

Status Replica::apply(std::vector<Delta> deltas) {
  // A Burst covers only quick changes that replace nothing, such as all those of a seed.
  std::optional<PinnedTree::Burst> burst;
  bool changes_rules = false;
  for (const Delta& delta : deltas) {
    changes_rules |= delta.last && steers_rules(delta.path.name());
    if (!delta.expected.absent() || delta.reuse || delta.aside)
      burst.reset();
    else if (!burst)
      burst.emplace(index_.tree());
    std::optional<Outcome> outcome = applier_.apply(delta);
    if (!outcome) continue;
    outcomes_.push_back(std::move(*outcome));
    if (outcomes_.back().code != 0) continue;
    // The outcome reports the new node, so an update is needed only if it has changed again.
    if (index_.at(delta.path).node == outcomes_.back().result)
      index_.changed().erase(delta.path);
    else
      index_.changed().insert(delta.path);
  }
  index_.drain_watcher();
  // Now rather than at the next scan, when a seed would have filled the folder.
  return changes_rules ? index_.follow_rules(ScanMode::kBarrier) : Status();
}

Result<std::optional<Report>> Replica::next_report() {
  if (!outcomes_.empty()) return take_outcomes();
  if (index_.awaits_rules()) return std::nullopt;
  if (!index_.changed().empty() || !index_.postponed().empty()) return take_updates();
  return std::nullopt;
}

Report Replica::take_updates() {
  Report report{.unwatched = index_.unwatched()};
  std::set<RelPath>& changed = index_.changed();
  size_t bytes = 0;
  while (!changed.empty() && report.updates.size() < kUpdatesPerReport &&
         bytes < kPathBytesPerReport) {
    RelPath path = std::move(changed.extract(changed.begin()).value());
    bytes += path.str().size();
    const Index::Record& record = index_.at(path);
    report.updates.push_back({.path = std::move(path),
                              .node = record.node,
                              .open_for_writing = record.open_for_writing});
  }
  report.more = !changed.empty();
  for (const RelPath& path : std::exchange(index_.postponed(), {}))
    if (report.postponed.size() < kMaxPostponed) report.postponed.push_back(path);
  return report;
}

void Replica::attach_contents(Report& report) {
  if (report.updates.size() > kMaxUpdatesWithContent) return;
  uint64_t room = kBatchBytes;
  for (auto& [path, node, content, open] : report.updates) {
    if (!node.has_content() || node.size > room) continue;
    room -= node.size;
    if (auto read = read_extent({path, 0, node.size, node.is_symlink()}))
      content = std::move(*read);
  }
}

Future<ExtentData> Replica::read(std::vector<Extent> extents) {
  ExtentData contents;
  const PinnedTree::Burst burst(index_.tree());
  for (const Extent& extent : extents) {
    // A piece that is missing fails its file's digest, and the next scan finds out why.
    Result<std::string> piece = read_extent(extent);
    contents.push_back(piece ? std::move(*piece) : "");
  }
  return ready_future<ExtentData>(std::move(contents));
}

Future<Chunks> Replica::chunks(const ChunkQuery& query) {
  const Result<Content> content = Content::open(index_.tree(), query.path);
  Result<Chunks> chunks = content ? chunk_file(*content, query) : content.error();
  if (!chunks && chunks.code() != EINTR) chunks = Chunks();  // the file then goes whole
  return ready_future(std::move(chunks));
}

Future<Done> Replica::precheck(const Delta& first) {
  return ready_future(applier_.precheck(first));
}

Future<Done> Replica::flush(std::vector<RelPath> paths) {
  Future<Done> flushed;
  flusher_.post([flushed, job = flush_job(std::move(paths))] { flushed.set(job()); });
  return flushed;
}

std::function<Status()> Replica::flush_job(std::vector<RelPath> paths) const {
  return [tree = index_.shared_tree(), paths = std::move(paths), folders = index_.filesystems()] {
    return flush_paths(*tree, paths, folders);
  };
}

void Replica::remove_abandoned() {
  std::erase_if(index_.temp_files(),
                [this](const RelPath& path) { return remove_if_abandoned(index_.tree(), path); });
}

Result<std::string> Replica::read_extent(const Extent& extent) {
  PinnedTree& tree = index_.tree();
  if (!extent.of_symlink) {
    if (extent.offset == 0 || !reading_ || reading_->first != extent.path)
      reading_.emplace(extent.path, TRY(Content::open(tree, extent.path)));
    Result<std::string> piece = reading_->second.read(extent.offset, extent.length);
    // Only a write-ahead log is costly to open, and a deleted file keeps its space while open.
    if (reading_->second.log() == nullptr) reading_.reset();
    return piece;
  }
  const std::string target = TRY(tree.stat(extent.path)).target;
  return contained_target(extent.path, target, tree.root_path())
      .value_or("")
      .substr(0, extent.length);
}

}  // namespace hermitfs::sync
