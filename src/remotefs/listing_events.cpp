#include "remotefs/listing_events.h"

#include <utility>

namespace hermitfs {
namespace {
constexpr size_t kMaxListingEvents = 16384;
}  // namespace

void ListingEvents::add(const RelPath& path, const std::optional<Attr>& old,
                        const std::optional<Attr>& now) {
  using enum PathEvent::Kind;
  if (!old && !now) return;
  if (events_.size() >= kMaxListingEvents) {
    if (events_.back().kind != kMissed) events_.push_back({kMissed, folder_, true});
    return;
  }
  if (!now) {
    removals_[old->id] = events_.size();
    return events_.push_back({kRemoved, path, old->is_folder()});
  }
  const bool is_same = old && now->is_same(old->id, old->mode);
  if (const auto removal = is_same ? removals_.end() : removals_.find(now->id);
      removal != removals_.end()) {
    PathEvent& event = events_[removals_.extract(removal).mapped()];
    event.kind = kMovedIn;
    event.from = std::exchange(event.path, path);
    return;
  }
  if (!is_same) events_.push_back({old ? kMovedIn : kCreated, path, now->is_folder()});
  if (now->is_file() && (!is_same || old->size != now->size || old->mtime_ns != now->mtime_ns))
    events_.insert(events_.end(), {{kWritten, path}, {kClosed, path}});
  else if (is_same && (old->mode != now->mode || old->xattr_digest != now->xattr_digest))
    events_.push_back({kTouched, path, now->is_folder()});
}

}  // namespace hermitfs
