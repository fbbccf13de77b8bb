#pragma once

#include <deque>
#include <list>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "remotefs/block_cache.h"
#include "remotefs/inode_table.h"

namespace hermitfs {

// Foresees what Node loads from node_modules. Its reads jump from package to package, so no order
// of paths predicts them, but each package.json names the packages that come next. Once a program
// has read a package's manifest and then one of its scripts, the plan takes in the scripts of that
// package and of all that it depends on. Not thread-safe.
class PackagePlan {
 public:
  // What to ask for now, in this order.
  struct Step {
    std::vector<std::pair<RelPath, Attr>> files;
    std::vector<RelPath> unlisted;
    std::optional<FileId>
        awaited;  // a manifest, without which the next step may have nothing to do
  };

  // For a program's read of a file. True if that gives the plan something to do.
  bool note_read(const RelPath& path);
  bool has_work() const { return !packages_.empty(); }
  // Whether the file is in a package that later steps will deal with.
  bool covers(const RelPath& path) const;
  Step next(const InodeTable& inodes, BlockCache& blocks);
  // Forgets the packages, so that they are planned again when they are next loaded.
  void clear();

 private:
  struct Package {
    RelPath folder;
    bool is_dependency = false;  // if not, a program is loading it
    bool is_manifest_asked = false;
    std::optional<std::vector<std::string>> unresolved;  // dependencies; absent until they are read
    std::deque<RelPath> unvisited;                       // folders, the shallowest first
    int64_t bytes = 0;                                   // of the files that were planned
    int steps = 0;
  };
  // The work of one step.
  struct Context {
    const InodeTable& inodes;
    BlockCache& blocks;
    Step step;
    std::vector<std::pair<RelPath, Attr>> scripts;

    // Null if it is not there, or if that is not known yet. The latter sets `pending`.
    const Attr* find(const RelPath& path, bool& pending);
  };

  void add(const RelPath& folder, bool is_dependency);
  void read_manifest(Package& package, Context& context);
  bool resolve(const RelPath& package, const std::string& name, Context& context);
  void visit_folders(Package& package, Context& context);

  std::set<RelPath> read_;     // the packages whose manifest a program has read
  std::set<RelPath> planned_;  // so far, also those that are done
  std::list<Package> packages_;
  int64_t credit_ = 0;  // in bytes
};

}  // namespace hermitfs
