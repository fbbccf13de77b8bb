#pragma once

#include <map>
#include <optional>
#include <vector>

#include "tree/attr.h"
#include "tree/events.h"

namespace hermitfs {

// The events that explain how a folder's listing differs from its earlier one.
class ListingEvents {
 public:
  explicit ListingEvents(RelPath folder) : folder_(std::move(folder)) {}

  // The entries that are gone come first, so that renames can be told.
  void add(const RelPath& path, const std::optional<Attr>& old, const std::optional<Attr>& now);
  const std::vector<PathEvent>& events() const { return events_; }

 private:
  RelPath folder_;
  std::vector<PathEvent> events_;
  std::map<FileId, size_t> removals_;  // places in `events_`
};

}  // namespace hermitfs
