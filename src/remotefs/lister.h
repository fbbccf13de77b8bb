#pragma once

#include <set>

#include "remotefs/sandbox_image.h"

namespace hermitfs {

// Answers questions about names from the image, asking the agent first for what is missing or
// doubtful, and with it for what a walk of the tree would want next. The calls take the image's
// lock, held, and let go of it while they wait.
class Lister {
 public:
  using Lock = std::unique_lock<std::mutex>;

  explicit Lister(SandboxImage& image) : image_(image) {}

  Result<Attr> look_up(Lock& lock, const RelPath& path);
  // Good until the lock is let go.
  Result<const ListingCache::Folder*> folder(Lock& lock, const RelPath& path);
  // Asks for the folder without waiting, unless that is under way.
  void refresh(const RelPath& path);

 private:
  Status relist(Lock& lock, const RelPath& path);
  Status ask(const RelPath& path, const std::function<void(Status)>& done);
  Result<Attr> stat_alone(Lock& lock, const RelPath& path);
  void want_doubtful(const RelPath& first, msg::List& request) const;
  void want_unlisted(const RelPath& first, msg::List& request) const;

  SandboxImage& image_;
  std::multiset<RelPath> asked_;
};

}  // namespace hermitfs
