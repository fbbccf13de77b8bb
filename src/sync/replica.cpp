#include "sync/replica.h"

#include "policy/symlink_rule.h"
#include "sync/flush.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kFindingsPerReport = 4096;
constexpr size_t kPathBytesPerReport = 512 << 10;
constexpr size_t kMostFindingsWithContent = 64;
constexpr size_t kMostPostponed = 8;

}  // namespace

Status Replica::look(Depth depth, std::vector<RelPath> doubted) {
  reading_.reset();
  for (const RelPath& path : doubted) index_.doubt(path);
  return index_.refresh(depth);
}

Status Replica::apply(std::vector<Step> steps) {
  // Only for what replaces nothing and takes no time. A seed is all of this kind.
  std::optional<PinnedTree::Burst> burst;
  for (const Step& step : steps) {
    if (!step.expected.absent() || step.reuse || step.aside)
      burst.reset();
    else if (!burst)
      burst.emplace(index_.tree());
    std::optional<Outcome> outcome = applier_.apply(step);
    if (!outcome) continue;
    outcomes_.push_back(std::move(*outcome));
    if (outcomes_.back().code != 0) continue;
    // The outcome tells of it, so a finding is needed only if it has changed again.
    if (record_at(step.path).node == outcomes_.back().landed)
      index_.changed().erase(step.path);
    else
      index_.changed().insert(step.path);
  }
  index_.listen();
  return {};
}

Result<std::optional<Report>> Replica::next_report() {
  if (!outcomes_.empty()) return take_outcomes();
  if (!index_.changed().empty() || !index_.postponed().empty()) return take_findings();
  return std::nullopt;
}

Report Replica::take_findings() {
  Report report;
  std::set<RelPath>& changed = index_.changed();
  size_t bytes = 0;
  while (!changed.empty() && report.findings.size() < kFindingsPerReport &&
         bytes < kPathBytesPerReport) {
    RelPath path = std::move(changed.extract(changed.begin()).value());
    bytes += path.str().size();
    const Index::Record record = record_at(path);
    report.findings.push_back({.path = std::move(path),
                               .node = record.node,
                               .open_for_writing = record.open_for_writing});
  }
  report.more = !changed.empty();
  for (const RelPath& path : std::exchange(index_.postponed(), {}))
    if (report.postponed.size() < kMostPostponed) report.postponed.push_back(path);
  return report;
}

void Replica::enclose_contents(Report& report) {
  if (report.findings.size() > kMostFindingsWithContent) return;
  uint64_t room = kBatchBytes;
  for (auto& [path, node, content, open] : report.findings) {
    if (!node.has_content() || node.size > room) continue;
    room -= node.size;
    if (auto read = read_extent({path, 0, node.size, node.is_symlink()}))
      content = std::move(*read);
  }
}

Future<Contents> Replica::read(std::vector<Extent> extents) {
  Contents contents;
  const PinnedTree::Burst burst(index_.tree());
  for (const Extent& extent : extents) {
    // A piece that is missing fails its file's digest, and the next look finds out why.
    Result<std::string> piece = read_extent(extent);
    contents.pieces.push_back(piece ? std::move(*piece) : "");
  }
  return ready_future<Contents>(std::move(contents));
}

Future<Chunks> Replica::chunks(const ChunkQuery& query) {
  const Result<Content> content = Content::open(index_.tree(), query.path);
  Result<Chunks> chunks = content ? chunk_file(*content, query) : content.error();
  if (!chunks && chunks.code() != EINTR) chunks = Chunks();  // the file then goes whole
  return ready_future(std::move(chunks));
}

Future<Done> Replica::admit(const Step& first) { return ready_future(applier_.admit(first)); }

Future<Done> Replica::flush(std::vector<RelPath> paths) {
  Future<Done> flushed;
  flusher_.post([flushed, job = flush_job(std::move(paths))] { flushed.set(job()); });
  return flushed;
}

std::function<Status()> Replica::flush_job(std::vector<RelPath> paths) const {
  return [tree = index_.shared_tree(), paths = std::move(paths), folders = index_.filesystems()] {
    return paths.empty() ? flush_filesystems(*tree, folders) : flush_paths(*tree, paths);
  };
}

void Replica::reclaim_drafts() {
  std::erase_if(index_.drafts(),
                [this](const RelPath& path) { return reclaim_draft(index_.tree(), path); });
}

Index::Record Replica::record_at(const RelPath& path) const {
  const auto found = index_.records().find(path);
  return found == index_.records().end() ? Index::Record() : found->second;
}

Result<std::string> Replica::read_extent(const Extent& extent) {
  PinnedTree& tree = index_.tree();
  if (!extent.of_symlink) {
    if (extent.offset == 0 || !reading_ || reading_->first != extent.path)
      reading_.emplace(extent.path, TRY(Content::open(tree, extent.path)));
    Result<std::string> piece = reading_->second.read(extent.offset, extent.length);
    // Only a write-ahead log is costly to open, and a file that is held cannot free its space.
    if (reading_->second.log() == nullptr) reading_.reset();
    return piece;
  }
  const std::string target = TRY(tree.stat(extent.path)).target;
  return contained_target(extent.path, target, tree.root_path())
      .value_or("")
      .substr(0, extent.length);
}

}  // namespace hermitfs::sync
