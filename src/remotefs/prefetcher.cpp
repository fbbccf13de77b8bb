#include "remotefs/prefetcher.h"

#include <algorithm>

namespace hermitfs {
namespace {

constexpr auto kBlockBytes = static_cast<int64_t>(kPieceSize);
// What a miss earns, for both ends together: the first of a series, and any at most.
constexpr int64_t kFirstCredit = 1 << 20;
constexpr int64_t kLargestCredit = 8 << 20;
// Reading a fetched file earns this many times its cost, until the end is this far ahead.
constexpr int64_t kUseFactor = 3;
constexpr int64_t kLongestLead = 8 << 20;
// An end waits until it can pay for a request that is worth sending.
constexpr int64_t kLeastCredit = kBlockBytes / 2;
// Each entry costs this many bytes besides its content, so that tiny files use up credit too.
constexpr int64_t kEntryCost = 512;
constexpr int64_t kListingCost = 32 << 10;
// Up to here, what is fetched is sure to be in memory still when it is read.
constexpr int64_t kUnreadInMemory = BlockCache::kCapacity / 2;
// After a pause this long the readers are taken to be done, and their credit lapses.
constexpr auto kReadersPause = 2s;
constexpr uint64_t kLargestShallowFile = 32 << 10;
constexpr size_t kMaxRanges = 128;
constexpr size_t kMaxUnreadFiles = 1 << 16;

// Searches commonly skip these folders. So reads outside one fetch nothing in it, and vice versa.
bool is_commonly_skipped(std::string_view name) {
  return name.starts_with('.') || name == "node_modules";
}

// The outermost such folder above `path`, or else the root.
RelPath prefetch_scope(const RelPath& path) {
  RelPath scope;
  for (RelPath folder = path.parent(); !folder.is_root(); folder = folder.parent())
    if (is_commonly_skipped(folder.name())) scope = folder;
  return scope;
}

// The largest file that an end fetches when it is `lead` bytes ahead.
uint64_t largest_prefetched(int64_t lead) {
  return std::clamp(lead, 4 * kBlockBytes, kLongestLead) / 4;
}

int64_t prefetch_cost(const Attr& attr) {
  return static_cast<int64_t>(std::min(attr.size, largest_prefetched(kLongestLead))) + kEntryCost;
}

bool is_beyond(const RelPath& path, const RelPath& other, ListingWalk::Direction direction) {
  return direction == ListingWalk::Direction::kForward ? path > other : path < other;
}

}  // namespace

void Prefetcher::used(const RelPath& path, const Attr& attr) {
  if (packages_.note_read(path)) start();
  const auto unread = unread_.extract(attr.id);
  if (!unread) return;
  note_activity();
  const int64_t cost = prefetch_cost(attr);
  unread_bytes_ -= std::min(unread_bytes_, cost);
  Range* const range = find_range(path);
  if (range == nullptr) return;
  End& fetcher = range->end(unread.mapped());
  fetcher.ahead -= std::min(fetcher.ahead, cost);
  End& end = fetcher.finished ? range->end(opposite(unread.mapped())) : fetcher;
  end.credit += std::clamp<int64_t>(kLongestLead - end.ahead - end.credit, 0, kUseFactor * cost);
  if (end.credit >= kLeastCredit && !end.finished) start();
}

void Prefetcher::missed(const RelPath& path, const Attr& attr) {
  if (attr.size > largest_prefetched(kLongestLead)) return;
  note_activity();
  if (std::ranges::count(unsent_, path, &Wanted::path) > 0 || packages_.covers(path))
    return start();
  if (const Range* const range = find_range(path)) {
    // A file that was too large for the end, or that keeps changing, says nothing of the others.
    if (attr.size > kPieceSize || path == range->origin) return;
    ranges_.remove_if([&](const Range& other) { return &other == range; });
  }
  // A miss has cost a round trip, so it is worth about what the link carries in a few.
  const auto worth =
      std::clamp(4 * static_cast<int64_t>(state_.link.window()), kFirstCredit, kLargestCredit);
  const int64_t credit = fund_shallow_range(path, worth)
                             ? kFirstCredit / 4
                             : std::min(worth, kFirstCredit * (1 + misses_++ / 2));
  const End end{path, credit / 2};
  ranges_.push_front({prefetch_scope(path), path, {end, end}});
  while (ranges_.size() > kMaxRanges) ranges_.pop_back();
  start();
}

bool Prefetcher::fund_shallow_range(const RelPath& path, int64_t credit) {
  const RelPath packages = path.parent().parent();
  const auto is_counterpart = [&](const Range& other) {
    return other.origin.name() == path.name() && other.origin != path &&
           other.origin.depth() == path.depth() && packages.contains(other.origin);
  };
  if (std::ranges::none_of(ranges_, is_counterpart)) return false;
  auto range = std::ranges::find_if(
      ranges_, [&](const Range& other) { return other.shallow && other.scope == packages; });
  if (range == ranges_.end())
    range = ranges_.insert(ranges_.begin(), {packages, path, {End{path}, End{path}}, true});
  for (End& end : range->ends) end.credit = std::max(end.credit, credit / 2);
  return !std::ranges::all_of(range->ends, &End::finished);
}

Prefetcher::Range* Prefetcher::find_range(const RelPath& path) {
  const RelPath scope = prefetch_scope(path);
  for (Range& range : ranges_)
    if (!range.shallow && range.scope == scope && range.end(Direction::kBackward).edge <= path &&
        path <= range.end(Direction::kForward).edge)
      return &range;
  return nullptr;
}

Prefetcher::Range* Prefetcher::find_neighbour(Range& range, Direction direction) {
  Range* nearest = nullptr;
  for (Range& other : ranges_)
    if (!range.shallow && !other.shallow && other.scope == range.scope &&
        is_beyond(other.origin, range.origin, direction) &&
        (nearest == nullptr || is_beyond(nearest->origin, other.origin, direction)))
      nearest = &other;
  return nearest;
}

void Prefetcher::note_activity() {
  const auto now = Clock::now();
  if (now - std::exchange(last_active_, now) < kReadersPause) return;
  misses_ = unread_bytes_ = 0;
  unlistable_.clear();
  if (!packages_.has_work()) packages_.clear();
  for (Range& range : ranges_)
    for (End& end : range.ends) end.credit = std::min(end.credit, kLeastCredit);
}

void Prefetcher::start() {
  if (!std::exchange(running_, true)) worker_.post([this] { run(); });
}

void Prefetcher::run() {
  StateLock lock(state_);
  while (packages_.has_work() || Clock::now() - last_active_ < kReadersPause) {
    if (packages_.has_work()) {
      if (!follow_plan(lock) && state_.link.connection() == 0) packages_.clear();
      continue;
    }
    bool has_room = true;
    if (unread_bytes_ > kUnreadInMemory)
      state_.client.unlocked(lock, [&] { has_room = state_.disk.await_room(); });
    if (packages_.has_work()) continue;
    const auto [range, direction] = neediest_end();
    if (range == nullptr || !has_room) break;
    Batch batch = advance(*range, direction);
    unsent_ = std::move(batch.blocks);
    Status status = fetch(lock, direction);
    if (status && batch.unlisted) status = list(lock, *batch.unlisted);
    if (!status) ranges_.clear();  // the link is down
  }
  running_ = false;
}

// The listings are asked for behind the files, so one wait brings both.
Status Prefetcher::follow_plan(Lock& lock) {
  const PackagePlan::Step step = packages_.next(state_.inodes, state_.blocks);
  Batch batch;
  for (const auto& [path, attr] : step.files) want(path, attr, batch);
  unsent_ = std::move(batch.blocks);
  TRY(fetch(lock, Direction::kForward));
  if (!step.unlisted.empty()) return state_.lister.list_with_subfolders(lock, step.unlisted);
  return state_.client.wait(
      lock, [&] { return !step.awaited || !state_.blocks.is_in_flight(*step.awaited, 0); });
}

// Of the ends that have credit, the one that is least ahead: a reader may be about to pass it.
std::pair<Prefetcher::Range*, Prefetcher::Direction> Prefetcher::neediest_end() {
  std::pair<Range*, Direction> best{nullptr, Direction::kForward};
  for (Range& range : ranges_)
    for (const Direction direction : {Direction::kForward, Direction::kBackward})
      if (const End& end = range.end(direction);
          !end.finished && end.credit >= kLeastCredit &&
          (best.first == nullptr || end.ahead < best.first->end(best.second).ahead))
        best = {&range, direction};
  return best;
}

// Moves an end on by about one request's worth.
Prefetcher::Batch Prefetcher::advance(Range& range, Direction direction) {
  using enum ListingWalk::Next;
  End& end = range.end(direction);
  Range* const neighbour = find_neighbour(range, direction);
  const int64_t spent_at = std::max<int64_t>(0, end.credit - kBlockBytes);
  Batch batch;
  bool met = false;
  const auto visit = [&](const RelPath& folder, const std::string& name,
                         const Attr& attr) REQUIRES(state_.mutex) {
    end.finished = !range.scope.contains(folder);
    if (end.finished || end.credit <= spent_at) return kStop;
    auto path = folder.child(name);
    if (!path) return kPass;
    const bool skipped = (range.scope.is_root() && is_commonly_skipped(name)) ||
                         (range.shallow && folder != range.scope);
    if (attr.is_folder() && !skipped) {
      const InodeTable::Folder* listing = state_.inodes.listing(*path);
      if (listing != nullptr && !listing->entries.empty()) return kEnter;
      if (listing == nullptr && is_worth_listing_ahead(attr) && !unlistable_.contains(*path)) {
        end.credit -= kListingCost;
        batch.unlisted = std::move(*path);
        return kStop;
      }
    }
    met = neighbour != nullptr &&
          !is_beyond(neighbour->end(opposite(direction)).edge, *path, direction);
    if (met) return kStop;
    const uint64_t largest =
        range.shallow ? kLargestShallowFile : largest_prefetched(end.ahead + end.credit);
    const int64_t cost = attr.is_file() && attr.size <= largest ? want(*path, attr, batch) : 0;
    end.ahead += cost;
    end.credit -= std::max(cost, kEntryCost);
    end.edge = std::move(*path);
    return kPass;
  };
  if (ListingWalk::beside(end.edge, direction).run(state_.inodes, visit)) end.finished = true;
  if (met) merge(range, *neighbour, direction);
  if (end.finished) range.end(opposite(direction)).credit += std::exchange(end.credit, 0);
  return batch;
}

int64_t Prefetcher::want(const RelPath& path, const Attr& attr, Batch& batch) const {
  const size_t before = batch.blocks.size();
  for (uint64_t index = 0; index * kPieceSize < attr.size; ++index)
    if (state_.blocks.is_missing(attr.id, index)) batch.blocks.push_back({path, attr, index});
  return batch.blocks.size() > before ? prefetch_cost(attr) : 0;
}

// The two ends that met hand their credit on to those that go the same way.
void Prefetcher::merge(Range& range, Range& neighbour, Direction direction) {
  const Direction back = opposite(direction);
  neighbour.end(direction).credit += range.end(direction).credit;
  range.end(back).credit += neighbour.end(back).credit;
  range.end(direction) = std::move(neighbour.end(direction));
  ranges_.remove_if([&](const Range& other) { return &other == &neighbour; });
}

Status Prefetcher::list(Lock& lock, const RelPath& folder) {
  const auto listed = state_.lister.folder(lock, folder);
  if (listed) return {};
  unlistable_.insert(folder);
  return state_.link.connection() != 0 ? Status() : listed.error();
}

// Sends what the disk cache lacks of `unsent_`.
Status Prefetcher::fetch(Lock& lock, Direction direction) {
  std::vector<std::optional<DiskCache::Key>> keys;
  keys.reserve(unsent_.size());
  for (const Wanted& block : unsent_) keys.push_back(state_.disk_key(block.attr, block.index));
  state_.client.unlocked(lock, [&] {
    for (auto& key : keys)
      if (key && state_.disk.has(*key)) key.reset();
  });
  std::vector<Wanted> request;
  size_t bytes = 0;
  Status status;
  for (size_t i = 0; i < keys.size() && status; ++i) {
    const Wanted& block = unsent_[i];
    if (block.index == 0) unread_.insert_or_assign(block.attr.id, direction);
    if (keys[i]) {
      request.push_back(block);
      bytes += std::min(kPieceSize, block.attr.size - block.index * kPieceSize) + kEntryCost;
    }
    if (bytes >= kPieceSize || (bytes > 0 && i + 1 == keys.size()))
      status = send(lock, std::exchange(request, {}), std::exchange(bytes, 0));
  }
  unsent_.clear();
  if (unread_.size() > kMaxUnreadFiles) unread_.clear();
  return status;
}

Status Prefetcher::send(Lock& lock, std::vector<Wanted> blocks, size_t bytes) {
  // Blocks are in flight only once there is room: a reader must not wait behind the window.
  Result<Permit> share = Permit();
  state_.client.unlocked(lock, [&] { share = state_.link.reserve(bytes); });
  if (!share) return share.error();

  msg::Prefetch request;
  std::set<std::pair<FileId, uint64_t>> asked;
  for (auto& [path, attr, index] : blocks)
    if (state_.blocks.is_missing(attr.id, index) && asked.emplace(attr.id, index).second)
      request.blocks.push_back({std::move(path), index});
  if (asked.empty()) return {};
  const auto arrive = [this, asked](Result<msg::Prefetch::Reply> reply) REQUIRES(state_.mutex) {
    if (reply)
      for (const msg::Block& block : *reply)
        if (asked.contains({state_.inodes.from_agent(block.attr).id, block.index}))
          state_.updater.apply_block(block, block.index);
    for (const auto& [id, index] : asked) state_.blocks.set_in_flight(id, index, false);
  };
  TRY(state_.client.send(std::move(request), arrive, std::move(*share)));
  for (const auto& [id, index] : asked) state_.blocks.set_in_flight(id, index, true);
  unread_bytes_ += static_cast<int64_t>(bytes);
  state_.client.flush(lock);  // the next request may wait for this one's share of the window
  return {};
}

}  // namespace hermitfs
