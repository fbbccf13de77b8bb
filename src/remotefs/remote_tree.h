#pragma once

#include <memory>
#include <string>

#include "remotefs/write_tracker.h"
#include "tree/tree.h"
#include "wire/link.h"

namespace hermitfs {

class ChangeJournal;
class WriteBehind;

// The sandbox's workspace, with the caches that make it quick. Make it once the Link is open and
// the root is pinned, and close the Link before destroying it.
class RemoteTree : public Tree {
 public:
  // `cache_folder` belongs to this sandbox alone, and keeps file content between mounts; it may be
  // empty for none. With `lists_top`, it starts to list the top of the tree at once.
  static std::unique_ptr<RemoteTree> create(Link& link, const std::string& cache_folder,
                                            bool lists_top = true);

  // At most once, and before any change. See WriteBehind::Options.
  virtual WriteBehind& start_write_behind(ChangeJournal journal, bool defers,
                                          const std::string& copies_folder) = 0;
  // See SlowBursts.
  virtual int64_t longest_slow_burst() = 0;

  // The files that lack a write, until they are emptied, replaced or removed.
  virtual std::vector<LostWrite> lost_writes() = 0;
  // Returns once lost_writes() covers what the sandbox's latest restart took.
  virtual Status await_restart_checks() = 0;
  // A sentence for each damaged cache that was set aside.
  virtual std::vector<std::string> damage() = 0;

  // Brings these folders' listings into the cache, without the others that a walk would want.
  virtual Status cache_alone(const std::vector<RelPath>& folders) = 0;
  // These three answer from the cache, and neither wait for the link nor use it. The first two ask
  // for a listing that is up to date, and the last gives attributes however old they are.
  virtual bool is_cached(const RelPath& folder) = 0;
  virtual std::optional<std::vector<Entry>> list_if_cached(const RelPath& folder) = 0;
  virtual std::optional<Attr> last_known(const RelPath& path) = 0;

  // Null for none.
  virtual void observe(TreeObserver* observer) = 0;
};

}  // namespace hermitfs
