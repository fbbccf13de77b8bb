#pragma once

#include <optional>

#include "policy/rules.h"
#include "sync/apply.h"
#include "sync/reconcile.h"
#include "sync/recorder.h"
#include "sync/sync_state.h"

namespace hermitfs::sync {

// Checks every change to the host, and has it recorded. It does not trust the agent: the rules
// are applied again, to what the host itself can see.
class InboundPolicy final : public ApplyHooks {
 public:
  // `recorder` may be null. `rules` may change while this lives.
  InboundPolicy(PinnedTree& host, const SyncState& sync_state, const Rules& rules,
                Recorder* recorder)
      : host_(host), sync_state_(sync_state), rules_(rules), recorder_(recorder) {}

  // Why a change to the host must not be made. Called before any content is fetched for it.
  std::optional<Problem> veto(const Change& change) const;

  Status precheck(const Delta& delta) override;
  Status before_change(const RelPath& path, const Node& before, const Node& after,
                       bool appends) override;
  void after_change() override { edit_.reset(); }
  void cancel() override;

 private:
  std::optional<Problem> check_rules(const RelPath& path, const Node& node) const;
  Status check_link(RelPath link, std::string target) const;
  Status check_destination(const RelPath& place) const;
  Status check_not_side_file(const RelPath& path) const;
  Status check_space(uint64_t bytes) const;
  Status check_history_room(const RelPath& path) const;
  Rules::IsGitFolder git_folders() const;

  PinnedTree& host_;
  const SyncState& sync_state_;
  const Rules& rules_;
  Recorder* const recorder_;
  Rules::SandboxEdit edit_;
};

// The problem of a link that could lead out of the workspace.
Error leads_outside();

}  // namespace hermitfs::sync
