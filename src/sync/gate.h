#pragma once

#include <optional>

#include "sync/apply.h"
#include "sync/ledger.h"
#include "sync/reconcile.h"
#include "sync/undo_log.h"
#include "tree/rules.h"

namespace hermitfs::sync {

// The code of a change that the rules keep from the host.
inline constexpr int kRefused = EXDEV;

// Everything that comes down passes here. It takes nothing on the agent's word: the rules are
// applied again, to what the host itself can see.
class Gate final : public Keeper {
 public:
  // `undo` may be null. `rules` may change while this lives.
  Gate(PinnedTree& host, const Ledger& ledger, const Rules& rules, UndoLog* undo)
      : host_(host), ledger_(ledger), rules_(rules), undo_(undo) {}

  // For a change to the host, before anything is fetched for it.
  std::optional<Remark> objection(const Change& change) const;

  Status admit(const Step& step) override;
  Status keep(const RelPath& path, const Node& before, const Node& after, bool appends) override;
  void cancel() override;

 private:
  Status check_rules(const RelPath& path, const Node& node) const;
  Status check_link(RelPath link, std::string target) const;
  Status check_destination(const RelPath& place) const;
  Status check_not_side_file(const RelPath& path) const;
  Status check_space(uint64_t bytes) const;
  Status check_undo_room(const RelPath& path) const;
  Rules::IsGitFolder git_folders() const;

  PinnedTree& host_;
  const Ledger& ledger_;
  const Rules& rules_;
  UndoLog* const undo_;
};

// "on the host" or "in the sandbox".
std::string place_of(Role role);
// What to say of a change to side `to` that failed.
Remark remark_on_failure(Role to, const Error& error);
// What to say of a path at which either side has something that is not carried.
std::optional<Remark> remark_on_uncarried(const Ledger::Line& line, const Rules& rules);

}  // namespace hermitfs::sync
