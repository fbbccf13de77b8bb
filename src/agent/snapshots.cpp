#include "agent/snapshots.h"

#include <utility>

namespace hermitfs {
namespace {

constexpr uint64_t kStashLimit = 16 << 20;
constexpr uint64_t kStashEntryCost = 256;

}  // namespace

void Snapshots::take(sync::Replica& replica, uint64_t number, bool is_late) {
  uint64_t room = kStashLimit;
  do {
    sync::Report& report = reports_.emplace_back(replica.take_updates());
    replica.attach_contents(report);
    for (const sync::Update& update : report.updates) {
      const uint64_t cost = kStashEntryCost + update.node.size;
      if (!update.node.has_content() || update.content ||
          update.node.size > sync::kMaxStashedFile || cost > room)
        continue;
      room -= cost;
      stash(replica, update);
    }
  } while (reports_.back().more);
  reports_.back().snapshot = number;
  reports_.back().is_late = is_late;
}

void Snapshots::stash(sync::Replica& replica, const sync::Update& update) {
  const sync::Node& node = update.node;
  if (stash_.contains(node.digest)) return;
  auto read = replica.read({{update.path, 0, node.size, node.is_symlink()}}).take();
  if (!read || Digest::of(read->front()) != node.digest) return;
  stash_.emplace(node.digest, std::move(read->front()));
  stashed_bytes_ += stashed_.emplace_back(node.digest, kStashEntryCost + node.size).second;
  for (; stashed_bytes_ > kStashLimit; stashed_.pop_front()) {
    stash_.erase(stashed_.front().first);
    stashed_bytes_ -= stashed_.front().second;
  }
}

std::optional<sync::Report> Snapshots::next_report() {
  if (reports_.empty()) return std::nullopt;
  sync::Report report = std::move(reports_.front());
  reports_.pop_front();
  report.more = !reports_.empty();
  return report;
}

Result<sync::ExtentData> Snapshots::read(sync::Replica& replica,
                                         const std::vector<sync::Extent>& extents) {
  if (stash_.empty()) return replica.read(extents).take();
  sync::ExtentData pieces;
  for (const sync::Extent& extent : extents) {
    const auto kept = stash_.find(extent.digest);
    if (kept != stash_.end() && extent.offset <= kept->second.size())
      pieces.push_back(kept->second.substr(extent.offset, extent.length));
    else
      pieces.push_back(TRY(replica.read({extent}).take()).front());
  }
  return pieces;
}

}  // namespace hermitfs
