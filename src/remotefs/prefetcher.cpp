#include "remotefs/prefetcher.h"

#include <algorithm>

namespace hermitfs {
namespace {

constexpr size_t kFirstLead = 1 << 20;
constexpr size_t kLongestLead = 8 << 20;
// Each entry that is passed counts as this many bytes, so that a walk that finds no files ends too.
constexpr size_t kEntryCost = 256;
constexpr size_t kMaxBatchFiles = 256;

// Searches commonly skip these. A miss inside one starts a walk there.
bool is_commonly_skipped(std::string_view name) {
  return name.starts_with('.') || name == "node_modules";
}

}  // namespace

void Prefetcher::missed(const RelPath& path) {
  origin_ = path;
  folder_ = path.parent();
  after_ = path.name();
  wrapped_ = finished_ = false;
  lead_ = kFirstLead;
  ahead_ = 0;
  start();
}

void Prefetcher::used(size_t bytes) {
  bytes += kEntryCost;
  ahead_ -= std::min(ahead_, bytes);
  lead_ = std::min(kLongestLead, lead_ + 2 * bytes);
  if (ahead_ + kPieceSize < lead_) start();
}

void Prefetcher::start() {
  if (!finished_ && !std::exchange(running_, true)) worker_.post([this] { run(); });
}

void Prefetcher::run() {
  StateLock lock(state_);
  while (!finished_ && ahead_ + kPieceSize < lead_) fetch(lock, gather(lock));
  running_ = false;
}

std::vector<Prefetcher::Wanted> Prefetcher::gather(Lock& lock) {
  std::vector<Wanted> batch;
  for (size_t bytes = 0; !finished_ && ahead_ + kPieceSize < lead_ && bytes < kPieceSize / 2 &&
                         batch.size() < kMaxBatchFiles;) {
    ahead_ += kEntryCost;
    std::optional<Wanted> next = step(lock);
    if (!next || !is_needed(next->attr)) continue;
    bytes += next->attr.size;
    ahead_ += next->attr.size;
    batch.push_back(std::move(*next));
  }
  return batch;
}

std::optional<Prefetcher::Wanted> Prefetcher::step(Lock& lock) {
  const RelPath folder = folder_;
  const auto listed = state_.lister.folder(lock, folder);
  if (folder != folder_) return std::nullopt;  // a new miss, while we waited
  if (!listed && listed.code() != EACCES && listed.code() != ENOENT) {
    finished_ = true;
    return std::nullopt;
  }
  if (!listed || (*listed)->entries.upper_bound(after_) == (*listed)->entries.end()) {
    if (folder.is_root()) finished_ = std::exchange(wrapped_, true);
    after_ = folder.name();
    folder_ = folder.parent();
    return std::nullopt;
  }

  const auto& [name, number] = *(*listed)->entries.upper_bound(after_);
  const Attr& attr = *state_.inodes.confirmed(number);
  after_ = name;
  auto path = folder.child(name);
  if (!path) return std::nullopt;
  if (wrapped_ && *path >= origin_) finished_ = true;
  if (path->contains(origin_) ? attr.is_folder()
                              : is_worth_listing_ahead(attr) && !is_commonly_skipped(name)) {
    folder_ = *path;
    after_.clear();
  }
  return Wanted{std::move(*path), attr};
}

bool Prefetcher::is_needed(const Attr& attr) const {
  return attr.is_file() && attr.size > 0 && attr.size <= kPieceSize &&
         state_.blocks.is_missing(attr.id, 0);
}

void Prefetcher::fetch(Lock& lock, std::vector<Wanted> batch) {
  std::vector<std::optional<DiskCache::Key>> keys;
  keys.reserve(batch.size());
  for (const Wanted& wanted : batch) keys.push_back(state_.disk_key(wanted.attr, 0));
  std::vector<Wanted> missing;
  Result<Permit> credit = Permit();
  state_.client.unlocked(lock, [&] {
    size_t bytes = 0;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (keys[i] && state_.disk.has(*keys[i])) continue;
      bytes += batch[i].attr.size + kEntryCost;
      missing.push_back(std::move(batch[i]));
    }
    // Files are in flight only once there is room: a reader must not wait behind the window.
    if (!missing.empty()) credit = state_.link.reserve(bytes);
  });

  msg::Prefetch request;
  std::set<FileId> asked;
  for (Wanted& wanted : missing)
    if (is_needed(wanted.attr) && asked.insert(wanted.attr.id).second)
      request.paths.push_back(std::move(wanted.path));
  if (asked.empty() || !credit) return;
  const auto arrive = [this, asked](Result<msg::Prefetch::Reply> reply) REQUIRES(state_.mutex) {
    if (reply)
      for (const msg::Block& block : *reply)
        if (asked.contains(state_.inodes.from_agent(block.attr).id))
          state_.updater.apply_block(block, 0, true);
    for (const FileId& id : asked) state_.blocks.set_in_flight(id, 0, false);
  };
  if (state_.client.send(std::move(request), arrive, std::move(*credit)))
    for (const FileId& id : asked) state_.blocks.set_in_flight(id, 0, true);
  else
    finished_ = true;
  state_.client.flush(lock);  // the next batch may wait for this one's share of the window
}

}  // namespace hermitfs
