#pragma once

// What a Tree tells a mount so that programs which watch it with inotify hear of changes that were
// not made through it. Events are hints: no cache depends on them.

#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "base/fields.h"
#include "base/rel_path.h"

namespace hermitfs {

struct PathEvent {
  enum class Kind {
    kCreated,
    kRemoved,
    kMovedIn,   // from `from`, or from a place that nobody listens to
    kMovedOut,  // to such a place
    kWritten,
    kClosed,   // after writing
    kTouched,  // its attributes changed
    kMissed,   // something in this folder may have changed without an event
  };

  Kind kind = Kind::kMissed;
  RelPath path;
  bool is_folder = false;
  std::optional<RelPath> from;
  HERMITFS_FIELDS(kind, path, is_folder, from)
  bool operator==(const PathEvent&) const = default;

  bool changes_names() const { return kind >= Kind::kCreated && kind <= Kind::kMovedOut; }
};

// The mount's side. The calls neither block nor call back, and may come from any thread.
class EventSink {
 public:
  virtual ~EventSink() = default;

  // In the order in which they happened. The Tree shows their outcome already, and has told its
  // observer.
  virtual void happened(const std::vector<PathEvent>& events) = 0;
  // Asks for a call of EventSource::keep().
  virtual void review_watches() = 0;
};

// The Tree's side; see Tree::events(). Every call may come from any thread.
class EventSource {
 public:
  enum class OwnCall {
    kNames,    // makes, removes or renames
    kContent,  // writes, or sets attributes
    kClose,
  };

  virtual ~EventSource() = default;

  // Null for none, and then the other calls do nothing.
  virtual void report_to(EventSink* sink) = 0;
  // The kernel is being told of this folder, so a program may start to watch it at any moment,
  // unannounced. It is called at every lookup: it must be cheap, and never wait for the sandbox.
  virtual void listen(const RelPath& folder) = 0;
  // These folders, which include all those above them, are really watched. The source starts to
  // listen to them where it does not, and may stop listening to others. True if it wants another
  // call in about a second.
  virtual bool keep(const std::set<RelPath>& folders) = 0;
  // The mount changes `paths` itself while the result lives, which the kernel reports by itself.
  // For a source that cannot tell such changes from others.
  virtual std::shared_ptr<void> own_change(std::vector<RelPath> /*paths*/, OwnCall /*call*/) {
    return nullptr;
  }
};

}  // namespace hermitfs
