#pragma once

#include <deque>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/result.h"
#include "remotefs/inode_table.h"

namespace hermitfs {

// The names as the unanswered deferred changes will leave them, laid over the InodeTable. Without
// write-behind it stays empty. Not thread-safe.
class ForeseenNames {
 public:
  explicit ForeseenNames(const InodeTable& inodes) : inodes_(inodes) {}

  // Nothing if the table has the answer.
  std::optional<Result<Attr>> find(const RelPath& path) const;
  // Whether the sandbox has yet to make this folder, so that all of its entries are here.
  bool is_new(const RelPath& folder) const;
  // Turns the table's entries of a folder into those that callers are to see.
  void lay_over(const RelPath& folder, std::vector<Entry>& entries) const;

  // Programs take a file whose times or inode number move for one that someone has changed. So what
  // was shown before the answer stands in for the sandbox's values, for as long as those stay.
  Attr as_shown(Attr attr) const;
  void keep_times(const FileId& id, const Stamp& real, const Attr& foreseen);
  // For a folder or a symlink. A file's id has an alias in the table.
  void keep_id(const FileId& real, const Attr& foreseen);
  void forget_id(const FileId& real) { ids_.erase(real); }

  // The unanswered change to that very name, or 0.
  uint64_t changed_by(const RelPath& path) const;
  // Those to the folder's entries.
  std::vector<uint64_t> changes_in(const RelPath& folder) const;
  // The latest that a change at `path`, or a move of it, has to follow; or 0.
  uint64_t latest_around(const RelPath& path) const;

  // Change `serial` makes the name lead to `attr`, or to nothing. A file must stay pinned in the
  // table until answered().
  void set(const RelPath& path, const std::optional<Attr>& attr, uint64_t serial,
           bool made = false);
  // Change `serial` adds or removes an entry of a folder, which then has `attr`.
  void set_folder(const RelPath& folder, const Attr& attr, uint64_t serial);
  // Something that is not deferred has changed the folder's entries.
  void touch(const RelPath& folder, int64_t now_ns);
  // For each path of a change, and its parent. `as_foreseen`: the table has the outcome. True if a
  // folder's foreseen attributes give way to the table's. The observer must then be told, since the
  // kernel may have kept them.
  [[nodiscard]] bool answered(const RelPath& path, uint64_t serial, bool as_foreseen);

 private:
  struct Name {
    std::optional<Attr> attr;  // of a file, only the id counts
    uint64_t latest = 0;       // of the changes to it and to its entries
    uint64_t changed_by = 0;
    uint64_t made_by = 0;
  };
  struct Times {
    Stamp real;
    Stamp shown;
  };
  struct ShownId {
    FileId id;
    uint32_t type = 0;
  };

  Attr attr_of(const Name& name) const;
  template <class Visit>
  void for_each_entry(const RelPath& folder, const Visit& visit) const;

  const InodeTable& inodes_;
  std::map<RelPath, Name> names_;
  std::unordered_map<FileId, Times> times_;
  std::deque<FileId> timed_;  // the keys of `times_`, the oldest first
  std::unordered_map<FileId, ShownId> ids_;
};

}  // namespace hermitfs
