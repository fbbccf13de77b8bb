#include "sync/replica.h"

#include "base/io.h"
#include "tree/symlink_rule.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kFindingsPerReport = 4096;
constexpr size_t kPathBytesPerReport = 512 << 10;
constexpr size_t kMostFindingsWithContent = 64;

template <class T>
Future<T> at_hand(Result<T> result) {
  Future<T> future;
  future.set(std::move(result));
  return future;
}

}  // namespace

Status Replica::look(Depth depth, std::vector<RelPath> doubted) {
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
    const std::optional<Result<Node>> landed = applier_.apply(step);
    if (!landed) continue;
    if (!*landed) {
      outcomes_.push_back({.code = landed->code(), .message = landed->error().message});
      continue;
    }
    outcomes_.push_back({.landed = **landed});
    // The outcome tells of it, so a finding is needed only if it has changed again.
    if (node_at(step.path) == **landed)
      index_.changed().erase(step.path);
    else
      index_.changed().insert(step.path);
  }
  index_.listen();
  return {};
}

Result<std::optional<Report>> Replica::next_report() {
  if (!outcomes_.empty()) return take_outcomes();
  if (!index_.changed().empty()) return take_findings();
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
    const Node node = node_at(path);
    report.findings.push_back({std::move(path), node});
  }
  report.more = !changed.empty();
  return report;
}

void Replica::enclose_contents(Report& report) {
  if (report.findings.size() > kMostFindingsWithContent) return;
  uint64_t room = kBatchBytes;
  for (auto& [path, node, content] : report.findings) {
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
  return at_hand<Contents>(std::move(contents));
}

Future<Chunks> Replica::chunks(const RelPath& path, uint64_t length, uint64_t average) {
  const Result<UniqueFd> file = open_regular(index_.tree(), path);
  Result<Chunks> chunks = file ? chunk_file(file->get(), length, average) : file.error();
  if (!chunks && chunks.code() != EINTR) chunks = Chunks();  // the file then goes whole
  return at_hand(std::move(chunks));
}

void Replica::reclaim_drafts() {
  for (const RelPath& path : index_.take_drafts()) reclaim_draft(index_.tree(), path);
}

Node Replica::node_at(const RelPath& path) const {
  const auto found = index_.records().find(path);
  return found == index_.records().end() ? Node() : found->second.node;
}

Result<std::string> Replica::read_extent(const Extent& extent) {
  PinnedTree& tree = index_.tree();
  if (!extent.of_symlink)
    return read_at(TRY(open_regular(tree, extent.path)).get(), extent.offset, extent.length);
  const std::string target = TRY(tree.stat(extent.path)).target;
  return contained_target(extent.path, target, tree.root_path())
      .value_or("")
      .substr(0, extent.length);
}

}  // namespace hermitfs::sync
