#pragma once

// Which of the history's entries an `undo` or a `redo` takes back.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "history/undo.h"

namespace hermitfs::history {

struct Selection {
  std::vector<StepEntry> entries;  // the oldest first
  std::map<int64_t, Step> steps;   // by id

  // "step 3" or "steps 3 to 5". It must not be empty.
  std::string describe() const;
};

class Selector {
 public:
  Selector(History& history, const UndoOptions& options)
      : history_(history), steps_(history.steps()), options_(options) {}

  // Empty if there is nothing to undo. A later call passes over these entries.
  Result<Selection> next();

 private:
  // Returns whether it found an entry at or below one of `paths`.
  Result<bool> add(const Step& step, const PathSet& paths);
  Status add_latest();
  Status add_latest_touching(const RelPath& path);

  History& history_;
  Steps& steps_;
  const UndoOptions& options_;
  std::set<int64_t> taken_;
  Selection selection_;
};

}  // namespace hermitfs::history
