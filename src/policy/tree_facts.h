#pragma once

// What the rules read from the tree that they judge: each folder's .gitignore, and the entries that
// make it a repository or a folder of dependencies.

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/digest.h"
#include "base/mutex.h"
#include "policy/repository.h"
#include "tree/pinned_tree.h"

namespace hermitfs {

// What a tree's own files do not tell. The host asks git and its records, and the agent has the
// host's answers in a RuleSet. Thread-safe.
class GitSource {
 public:
  virtual ~GitSource() = default;

  // The work tree that starts at `folder`, or null. The root always has one. An answer may be kept
  // for as long as `generation` is the same.
  virtual std::shared_ptr<const Repository> repository_at(const RelPath& folder, bool has_git_entry,
                                                          uint64_t generation) = 0;
  // repository_at() may give an outdated list of tracked paths, since most verdicts do not need it
  // and git rewrites its index often. This gives `known` with the list as it is now.
  virtual std::shared_ptr<const Repository> with_current_index(
      std::shared_ptr<const Repository> known, uint64_t /*generation*/) {
    return known;
  }
  // The hooks and the settings of the work tree that repository_at() has just read. A RuleSet that
  // was made before then lacks them.
  struct Guards {
    std::vector<RelPath> hook_paths;
    std::vector<RelPath> protected_paths;
  };
  virtual Guards guards_at(const RelPath& /*folder*/) { return {}; }
  // The versions of the folder's .gitignore that count beside `current`.
  virtual std::vector<std::string> earlier_versions(const RelPath& folder,
                                                    const std::string& current) = 0;
  // Changes whenever earlier_versions() may give another answer.
  virtual uint64_t edits_revision() { return 0; }
  // See Rules::begin_sandbox_edit().
  virtual Result<std::shared_ptr<void>> begin_edit(const RelPath& /*file*/) { return nullptr; }
};

Stamp stamp_from_stat(const struct stat& found);

// Reads `name` in the folder `fd` as git reads a .gitignore: it is empty unless it is a file.
Result<std::string> read_git_ignore(int fd, const std::string& name);

// A cache of facts about folders. Each is checked against the disk once in a generation, for one or
// two stat calls. Thread-safe.
class TreeFacts {
 public:
  struct Folder {
    bool has_marker = false;  // see kDependencyMarkers
    bool has_git_entry = false;
    std::optional<IgnoreFile> ignore_file;
    Digest fingerprint;  // of those three; zero if it has none of them
  };

  TreeFacts(std::shared_ptr<PinnedTree> tree, std::shared_ptr<GitSource> git);

  GitSource& git() const { return *git_; }
  uint64_t generation() const { return generation_; }
  void begin_generation() { ++generation_; }
  // Changes when a .gitignore is found changed that has earlier versions or rules tracked paths.
  uint64_t revision() const { return revision_; }

  // `around` is the work tree that the folder's parent is in, and null for the root. `own` gets the
  // work tree that starts at the folder, if one does. The folder need not exist.
  std::shared_ptr<const Folder> folder(const RelPath& path, const Repository* around,
                                       std::shared_ptr<const Repository>& own);

 private:
  // All zeros for what does not exist.
  struct Version {
    uint64_t inode = 0;
    Stamp stamp;
    bool operator==(const Version&) const = default;
  };
  struct Cached {
    std::shared_ptr<const Folder> facts;
    uint64_t generation = 0;
    uint64_t edits_revision = 0;
    Version folder;
    Version ignore_file;
    bool settled = false;  // any later change will move one of the two
    bool ignore_case = false;
    uint32_t cost = 0;  // roughly, the memory of its patterns
  };

  Version version_of(const std::string& path) const;
  bool is_current(const RelPath& path, const Cached& cached) const;
  Folder probe(const RelPath& path, Cached& cached, IgnoreText& text) const;
  void store(Cached& cached, Folder facts, IgnoreText text) REQUIRES(mutex_);
  void evict_plain_folders() REQUIRES(mutex_);

  const std::shared_ptr<PinnedTree> tree_;
  const std::shared_ptr<GitSource> git_;
  UniqueFd root_;
  std::atomic<uint64_t> generation_ = 1;
  std::atomic<uint64_t> revision_ = 0;

  Mutex mutex_;
  std::unordered_map<RelPath, Cached> folders_ GUARDED_BY(mutex_);
  size_t kept_by_eviction_ GUARDED_BY(mutex_) = 0;
  uint64_t cost_ GUARDED_BY(mutex_) = 0;
};

}  // namespace hermitfs
