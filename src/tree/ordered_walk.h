#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tree/tree.h"

namespace hermitfs {

// Every path below a Tree's root, in RelPath's order. It holds one listing per level.
class OrderedWalk {
 public:
  struct Step {
    RelPath path;
    Attr attr;
    int problem = 0;  // errno, if this could not be stat-ed, or is a folder not listed in full
  };
  // What it returns false for is left out, with all below it.
  using Filter = std::function<bool(const RelPath&, const Attr&)>;

  static Result<OrderedWalk> start(Tree& tree, Filter wanted = nullptr);

  // Nothing at the end. A folder that vanishes before it is listed is passed over.
  std::optional<Step> next();

 private:
  struct Level {
    RelPath folder;
    std::vector<Entry> entries;
    size_t next = 0;
  };

  OrderedWalk(Tree& tree, Filter wanted) : tree_(&tree), wanted_(std::move(wanted)) {}
  Status enter(const RelPath& folder);

  Tree* tree_;
  Filter wanted_;
  std::vector<Level> levels_;
};

}  // namespace hermitfs
