#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/rel_path.h"
#include "tree/attr.h"

namespace hermitfs {

// The folders that the agent has listed, and how far each can be believed. It takes no lock.
class ListingCache {
 public:
  // How long what is not watched is believed. With the trip here, that is within a second.
  static constexpr Clock::duration kUnwatchedLife = 800ms;

  using Entries = std::map<std::string, Attr, std::less<>>;
  struct Folder {
    Entries entries;
    bool watched = false;
    Clock::time_point checked;
  };
  using Folders = std::map<RelPath, Folder>;

  // Roughly the memory that an entry takes.
  static size_t weight(const std::string& name, const Attr& attr) {
    return 200 + name.size() + attr.target.size();
  }

  const Folders& folders() const { return folders_; }
  const Folder* find(const RelPath& folder) const;
  size_t weight() const { return weight_; }

  // Whether something unwatched that was `checked` then is good for a call that began `since`.
  bool is_recent(Clock::time_point checked, Clock::time_point since) const;

  // Replaces the entries if there are any given, and returns the old ones.
  Entries store(const RelPath& folder, std::optional<Entries> entries, bool watched);
  // Sets or removes one entry, if its folder is listed, and returns the old one.
  std::optional<Attr> set(const RelPath& path, const std::optional<Attr>& attr);

  // Each of these takes `folder` itself too.
  void erase_below(const RelPath& folder);
  void doubt_below(const RelPath& folder);
  // Ends the life of all that is not watched.
  void expire() { expired_at_ = Clock::now(); }
  void expire(const RelPath& folder);

 private:
  static size_t weight(const RelPath& path, const Folder& folder);

  Folders folders_;
  size_t weight_ = 0;
  Clock::time_point expired_at_;
};

}  // namespace hermitfs
