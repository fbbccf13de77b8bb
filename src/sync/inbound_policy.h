#pragma once

#include <optional>

#include "policy/rules.h"
#include "sync/apply.h"
#include "sync/reconcile.h"
#include "sync/sync_state.h"
#include "sync/undo_log.h"

namespace hermitfs::sync {

// The code of a change that the rules keep from the host.
inline constexpr int kRefused = EXDEV;

// Everything that comes down passes here. It takes nothing on the agent's word: the rules are
// applied again, to what the host itself can see.
class InboundPolicy final : public ApplyHooks {
 public:
  // `undo` may be null. `rules` may change while this lives.
  InboundPolicy(PinnedTree& host, const SyncState& sync_state, const Rules& rules, UndoLog* undo)
      : host_(host), sync_state_(sync_state), rules_(rules), undo_(undo) {}

  // For a change to the host, before anything is fetched for it.
  std::optional<Problem> objection(const Change& change) const;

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
  const SyncState& sync_state_;
  const Rules& rules_;
  UndoLog* const undo_;
};

// "on the host" or "in the sandbox".
std::string place_of(Role role);
// What to say of a change to side `to` that failed.
Problem problem_of_failure(Role to, const Error& error);
// What to say of a path at which either side has something that is not carried.
std::optional<Problem> problem_of_uncarried(const SyncState::Line& line, const Rules& rules);

}  // namespace hermitfs::sync
