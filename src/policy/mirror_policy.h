#pragma once

#include <string>

#include "policy/rules.h"
#include "tree/pinned_tree.h"

namespace hermitfs {

// Decides one call on a mirror mount, by the rules of that moment. A hidden path gives ENOENT where
// it would have to exist, and every other refusal is EACCES.
class MirrorPolicy {
 public:
  MirrorPolicy(PinnedTree& workspace, Rules rules)
      : workspace_(workspace), rules_(std::move(rules)) {}

  bool shows(const RelPath& path, uint32_t mode) const;
  Result<Attr> find(const RelPath& path) const;
  Result<std::vector<Entry>> list(const RelPath& folder) const;

  // To change or remove what is at `path`, whose attributes it returns.
  Result<Attr> may_change(const RelPath& path) const;
  // To put something with this mode at `path`, in place of whatever is there.
  Status may_put(const RelPath& path, uint32_t mode) const;
  Status may_link(const RelPath& path, const std::string& target) const;
  // To give what is at `from`, with all that it holds, the name `to`.
  Status may_move(const RelPath& from, const RelPath& to) const;

 private:
  bool is_git(const RelPath& folder) const;
  Verdict judge(const RelPath& path, Rules::Kind kind) const;
  Status keeps_shape(const RelPath& path) const;
  Status may_carry(const RelPath& from, const Attr& attr, const RelPath& to) const;
  Status may_carry_entry(const RelPath& from, const Attr& attr, const RelPath& to) const;

  PinnedTree& workspace_;
  const Rules rules_;
};

}  // namespace hermitfs
