#pragma once

#include <string>

#include "policy/rules.h"
#include "tree/pinned_tree.h"

namespace hermitfs {

// Checks one call on a mirror mount against the current rules. A hidden path gives ENOENT where the
// call needs it to exist, and every other refusal is EACCES.
class MirrorPolicy {
 public:
  MirrorPolicy(PinnedTree& workspace, Rules rules)
      : workspace_(workspace), rules_(std::move(rules)) {}

  bool shows(const RelPath& path, uint32_t mode) const;
  Result<Attr> find(const RelPath& path) const;
  Result<std::vector<Entry>> list(const RelPath& folder) const;

  // Whether the entry at `path` may be changed or removed. Returns its attributes.
  Result<Attr> may_change(const RelPath& path) const;
  // Whether an entry with this mode may be made at `path`, replacing whatever is there.
  Status may_put(const RelPath& path, uint32_t mode) const;
  Status may_link(const RelPath& path, const std::string& target) const;
  // Whether the entry at `from`, with all that it holds, may get the name `to`.
  Status may_move(const RelPath& from, const RelPath& to) const;

 private:
  bool is_git(const RelPath& folder) const;
  Verdict judge(const RelPath& path, Rules::EntryType type) const;
  Status check_not_new_repository(const RelPath& path) const;
  Status may_move_below(const RelPath& from, const Attr& attr, const RelPath& to) const;
  Status may_move_entry(const RelPath& from, const Attr& attr, const RelPath& to) const;

  PinnedTree& workspace_;
  const Rules rules_;
};

}  // namespace hermitfs
