#include "remotefs/remote_events.h"

#include <utility>

#include "remotefs/idle_folders.h"

namespace hermitfs {
namespace {

// Paths are at most 4 KiB, so a request stays within a message.
constexpr size_t kMaxFoldersInWatch = 256;
constexpr size_t kMaxUnansweredWatches = 8;
// For one call of keep(). Each also covers the next folders that need it.
constexpr size_t kMaxListingsForWatchers = 32;

// Such a folder is only watched, and not listed unasked. During a flood, its listing would hold up
// the agent for long enough that the watches were lost again.
bool is_huge_folder(const InodeTable& inodes, const RelPath& folder) {
  constexpr size_t kMostEntries = 4096;
  const InodeTable::Folder* listing = inodes.listing(folder);
  const auto number = inodes.resolve(folder);
  return (listing != nullptr && listing->entries.size() > kMostEntries) ||
         (number && !is_worth_listing_ahead(inodes.current(*number)));
}

}  // namespace

void RemoteEvents::report_to(EventSink* sink) {
  const StateLock lock(state_);
  state_.updater.report_to(sink);
}

// A link that rests is not woken for this. The next connection starts with a review.
void RemoteEvents::listen(const RelPath& folder) {
  const StateLock lock(state_);
  if (state_.updater.sink() == nullptr) return;
  if (const InodeTable::Folder* listing = state_.inodes.listing(folder)) {
    if (!listing->watched) ask_for_review();
  } else if (!folder.is_root() && state_.link.connection() != 0 &&
             state_.inodes.start_listening(folder)) {
    unsent_.push_back(folder);
    add_next_siblings(folder);
    send_watches();
  }
}

// The kernel learns of a folder's subfolders one after the other, and one request does for all.
void RemoteEvents::add_next_siblings(const RelPath& folder) {
  const RelPath parent = folder.parent();
  const InodeTable::Folder* listing = state_.inodes.listing(parent);
  if (listing == nullptr) return;
  auto entry = listing->entries.upper_bound(folder.name());
  for (size_t seen = 1; seen < kMaxFoldersInWatch && entry != listing->entries.end();
       ++seen, ++entry) {
    if (!state_.inodes.confirmed(entry->second)->is_folder()) continue;
    auto sibling = parent.child(entry->first);
    if (sibling && state_.inodes.listing(*sibling) == nullptr &&
        state_.inodes.start_listening(*sibling))
      unsent_.push_back(std::move(*sibling));
  }
}

void RemoteEvents::ask_for_review() {
  is_review_early_ = true;  // the program that caused it may have yet to add its watch
  if (EventSink* sink = state_.updater.sink()) sink->review_watches();
}

void RemoteEvents::send_watches() {
  while (!unsent_.empty() && unanswered_ < kMaxUnansweredWatches) {
    msg::Watch request;
    for (; !unsent_.empty() && request.folders.size() < kMaxFoldersInWatch; unsent_.pop_back())
      request.folders.push_back(std::move(unsent_.back()));
    const auto done = [this](Result<bool> watched) REQUIRES(state_.mutex) {
      --unanswered_;
      if (!watched) return unsent_.clear();
      lacks_watches_ = !*watched;
      if (lacks_watches_) {
        was_refused_ = true;
        ask_for_review();
      }
      send_watches();
    };
    if (state_.client.send(std::move(request), done)) ++unanswered_;
  }
}

// Only keep() tells for sure which folders programs watch, and finding that out is costly.
void RemoteEvents::give_back_watches(Clock::duration idle) {
  const StateLock lock(state_);
  const auto since = Clock::now() - idle;
  if (idle_since_ || find_idle_folders(state_.inodes, kept_, since).empty()) return;
  idle_since_ = since;
  if (state_.updater.sink() != nullptr) return ask_for_review();
  send_unwatch();
}

void RemoteEvents::send_unwatch() {
  std::vector<RelPath> idle = find_idle_folders(state_.inodes, kept_, *idle_since_);
  idle_since_.reset();
  for (size_t sent = 0; !idle.empty() && sent < kMaxUnansweredWatches; ++sent) {
    msg::Unwatch request;
    for (; !idle.empty() && request.folders.size() < kMaxFoldersInWatch; idle.pop_back())
      request.folders.push_back(std::move(idle.back()));
    // A program may have started to watch one of them meanwhile.
    std::ignore = state_.client.send(
        std::move(request), [this](const Status&) REQUIRES(state_.mutex) { ask_for_review(); });
  }
}

bool RemoteEvents::keep(const std::set<RelPath>& folders) {
  const StateLock lock(state_);
  EventSink* const sink = state_.updater.sink();
  if (sink == nullptr || state_.link.connection() == 0) return false;
  const uint64_t losses = state_.updater.watch_losses();
  const bool had_gap = std::exchange(known_losses_, losses) != losses || was_refused_;
  was_refused_ = false;
  bool again = std::exchange(is_review_early_, false);
  const uint64_t queued = state_.client.queued();
  std::vector<PathEvent> missed;
  for (const RelPath& folder : folders) {
    const InodeTable::Folder* listing = state_.inodes.listing(folder);
    if (listing != nullptr && listing->watched) continue;
    if (!state_.inodes.resolve(folder) && state_.inodes.listing(folder.parent()) != nullptr)
      continue;  // it is gone
    if (!lacks_watches_ && is_huge_folder(state_.inodes, folder)) {
      if (!state_.inodes.start_listening(folder)) continue;
      unsent_.push_back(folder);
      if (had_gap) missed.push_back({PathEvent::Kind::kMissed, folder, true});
      continue;
    }
    // Polling shows only what changes after a folder's first listing, which may follow the watch.
    if ((listing == nullptr && had_gap) || (lacks_watches_ && !kept_.contains(folder)))
      missed.push_back({PathEvent::Kind::kMissed, folder, true});
    if (state_.client.queued() - queued < kMaxListingsForWatchers) state_.lister.refresh(folder);
    again = true;
  }
  send_watches();
  sink->happened(missed);
  kept_ = folders;
  if (idle_since_) send_unwatch();
  return again;
}

}  // namespace hermitfs
