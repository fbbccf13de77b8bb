#include "agent/snapshots.h"

#include <fcntl.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/io.h"

namespace hermitfs {
namespace {

constexpr uint64_t kKeptMemoryLimit = 16 << 20;
constexpr uint64_t kKeptEntryCost = 256;
// The commands need the disk too, so the kept bytes take at most one part for this many free ones.
constexpr uint64_t kFreePartsForEachKept = 3;
// Only a file of its own can be sent as its holes and changed chunks, but each takes a descriptor.
constexpr size_t kMaxOwnKeptFiles = 64;

Status copy_version(PinnedTree& tree, const sync::Update& update, int to, uint64_t offset) {
  Hasher hasher;
  const auto on_block = [&](std::string_view block) {
    hasher.add(block);
    return write_at(to, std::exchange(offset, offset + block.size()), block);
  };
  const auto on_hole = [&](uint64_t length) {
    hasher.add_zeros(length);
    offset += length;
    return Status();
  };
  const sync::Content content = TRY(sync::Content::open(tree, update.path));
  TRY(content.for_each(0, update.node.size, on_block, on_hole));
  if (hasher.digest() != update.node.digest) return sync::changed_meanwhile();
  return check_call(::ftruncate(to, static_cast<off_t>(offset)), "truncate");
}

}  // namespace

void Snapshots::take(sync::Replica& replica, const Taking& taking) {
  do {
    sync::Report& report = reports_.emplace_back(replica.take_updates());
    replica.attach_contents(report);
    // What cannot be kept is read from the workspace, for as long as that has it.
    for (const sync::Update& update : report.updates)
      if (update.node.has_content() && update.node.size > 0 && !update.content)
        std::ignore = keep(replica, update, taking);
  } while (reports_.back().more);
  reports_.back().snapshot = taking.number;
  reports_.back().is_late = taking.is_late;
}

Status Snapshots::keep(sync::Replica& replica, const sync::Update& update, const Taking& taking) {
  const sync::Node& node = update.node;
  if (const auto known = kept_.find(node.digest); known != kept_.end()) {
    known->second.snapshot = taking.number;
    return {};
  }
  const bool is_small = node.size <= sync::kMaxStashedFile;
  const bool fits_memory = is_small && memory_bytes_ + node.size <= kKeptMemoryLimit;
  // A large file that is still being written, such as a log, is not worth a copy at each command.
  if (!fits_memory &&
      (taking.folder.empty() || (!is_small && replica.index().at(update.path).had_writer)))
    return {};
  Kept kept{.size = node.size};
  if (!fits_memory) kept = TRY(reserve(taking.folder, node.size));
  if (is_small) {
    sync::ExtentData read =
        TRY(replica.read({{update.path, 0, node.size, node.is_symlink()}}).take());
    if (Digest::of(read.front()) != node.digest) return sync::changed_meanwhile();
    if (fits_memory)
      kept.bytes = std::move(read.front());
    else
      TRY(write_at(kept.file->fd(), kept.offset, read.front()));
  } else {
    TRY(copy_version(replica.index().tree(), update, kept.file->fd(), kept.offset));
  }
  kept.snapshot = taking.number;
  usage_of(kept) += kKeptEntryCost + kept.size;
  own_files_ += kept.has_own_file ? 1 : 0;
  kept_.emplace(node.digest, std::move(kept));
  return {};
}

Result<Snapshots::Kept> Snapshots::reserve(const std::string& folder, uint64_t size) {
  struct statvfs disk {};
  TRY(check_call(::statvfs(folder.c_str(), &disk), folder));
  if ((disk_bytes_ + size) * kFreePartsForEachKept + size > disk.f_bavail * disk.f_frsize)
    return os_error(folder, ENOSPC);
  Kept kept{.size = size,
            .has_own_file = size > sync::kMaxStashedFile && own_files_ < kMaxOwnKeptFiles};
  if (!kept.has_own_file) kept.file = shared_file_.lock();
  const bool is_new = !kept.file;
  if (is_new) kept.file = std::make_shared<sync::Content>(TRY(nameless_file(folder)));
  if (kept.has_own_file) return kept;
  shared_file_ = kept.file;
  kept.offset = is_new ? 0 : shared_file_size_;
  shared_file_size_ = kept.offset + size;
  return kept;
}

void Snapshots::release(uint64_t number) {
  std::erase_if(kept_, [&](const auto& each) {
    const Kept& kept = each.second;
    if (kept.snapshot > number) return false;
    usage_of(kept) -= kKeptEntryCost + kept.size;
    own_files_ -= kept.has_own_file ? 1 : 0;
    return true;
  });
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
  if (kept_.empty()) return replica.read(extents).take();
  sync::ExtentData pieces;
  for (const sync::Extent& extent : extents) {
    const auto found = kept_.find(extent.digest);
    if (found == kept_.end() || extent.offset > found->second.size) {
      sync::ExtentData read = TRY(replica.read({extent}).take());
      pieces.push_back(std::move(read.front()));
      continue;
    }
    const Kept& kept = found->second;
    const uint64_t length = std::min(extent.length, kept.size - extent.offset);
    pieces.push_back(kept.file ? kept.file->read(kept.offset + extent.offset, length).value_or("")
                               : kept.bytes.substr(extent.offset, length));
  }
  return pieces;
}

// With no chunks, the file goes whole.
Result<sync::Chunks> Snapshots::chunks(sync::Replica& replica, const sync::ChunkQuery& query) {
  const auto found = kept_.find(query.digest);
  if (found == kept_.end()) return replica.chunks(query).take();
  if (!found->second.has_own_file) return sync::Chunks();
  return sync::chunk_file(*found->second.file, query).value_or({});
}

}  // namespace hermitfs
