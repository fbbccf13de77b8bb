// The part of the Engine that an undo needs, beside its passes.

#include "sync/engine.h"

namespace hermitfs::sync {

Status Engine::apply_to_sandbox(Source& from, std::vector<TransferItem>& items,
                                const TransferOptions& options, std::vector<Outcome>& outcomes) {
  std::vector<std::pair<RelPath, Node>> expected;
  expected.reserve(items.size());
  for (const TransferItem& item : items)
    expected.emplace_back(item.delta.path, item.delta.expected);
  Status applied = read_reports(Role::kSandbox);
  if (applied)
    applied = transfer_and_flush(from, peer_, items, options, outcomes, [this](Report report) {
      return record_report(Role::kSandbox, std::move(report));
    });
  if (!applied) peer_.close();
  for (size_t index = 0; index < std::min(outcomes.size(), expected.size()); ++index) {
    const auto& [path, node] = expected[index];
    // A later change may have been reported meanwhile.
    if (outcomes[index].code == 0 && sync_state_.at(path).now.sandbox == node)
      sync_state_.observe(Role::kSandbox, path, outcomes[index].result);
  }
  must_plan_ = true;
  return applied;
}

std::set<RelPath> Engine::held_deletions() const {
  std::set<RelPath> paths;
  if (!wipe_guard_.state().holding) return paths;
  for (const Row* row : reconcile(sync_state_, plan_options(Pass::kBarrier, {})).host_removals)
    paths.insert(row->first);
  return paths;
}

// Without a baseline for the host they seem new there, and go up again.
void Engine::give_back(const std::set<RelPath>& held) {
  if (held.empty()) return;
  for (const RelPath& path : held)
    sync_state_.set_base(path, {.nodes = {.sandbox = sync_state_.at(path).now.sandbox}});
  may_remove({}, false);
  needs_push_ = must_plan_ = true;
}

Status Engine::hold_again(const std::map<RelPath, Node>& bases) {
  TRY(scan_host(ScanMode::kBarrier));
  for (const auto& [path, base] : bases) {
    const Node host = sync_state_.at(path).now.host;
    sync_state_.set_base(path, {.nodes = {host, base}, .supplied = host.is_syncable()});
  }
  return save();
}

}  // namespace hermitfs::sync
