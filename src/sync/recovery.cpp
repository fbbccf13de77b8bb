#include "sync/recovery.h"

#include <map>
#include <set>

namespace hermitfs::sync {
namespace {

// What a power cut leaves of a file is whole pages.
constexpr uint64_t kPageSize = 4096;
constexpr size_t kMaxPrefixQueries = 256;

// Rewrites a baseline entry so that only `winner` seems to have changed the path.
void let_win(Role winner, const RelPath& path, SyncState& sync_state) {
  const PathState& state = sync_state.at(path);
  const Node& losing = state.now[opposite(winner)];
  BaselineEntry entry{.supplied = state.base.supplied};
  entry.nodes[opposite(winner)] = losing;
  entry.nodes[winner] = state.now[winner].absent() ? losing : Node();
  sync_state.set_base(path, entry);
}

// An edit moves a file's time. The same time with other bytes means that they missed the disk.
bool is_remnant_of(const Node& version, const Node& found) {
  return found.same_content(version) ||
         (found.is_file() && version.is_file() && found.mtime_ns == version.mtime_ns &&
          found.size <= version.size);
}

Role longer_side(const PathState& state) {
  return state.now.host.size > state.now.sandbox.size ? Role::kHost : Role::kSandbox;
}

// A file that was made shorter on purpose is an edit like any other.
bool may_be_prefix(const PathState& state) {
  const Role shorter = opposite(longer_side(state));
  const uint64_t size = state.now[shorter].size;
  return !state.base.left_alone && state.now.host.is_file() && state.now.sandbox.is_file() &&
         state.now.host.size != state.now.sandbox.size &&
         (size > state.base.nodes[shorter].size || size % kPageSize == 0);
}

// Whether the file on that side is the start of the other's, with zeros in place of the rest.
Result<bool> is_torn(const Row& row, Role role, Both<Side*> sides) {
  const auto& [path, state] = row;
  const Node& other = state.now[opposite(role)];
  if (!state.now[role].is_file() || !other.is_file()) return false;
  const ChunkQuery trimmed{.path = path, .length = state.now[role].size, .trims_zeros = true};
  const Chunks start = TRY(sides[role]->chunks(trimmed).take());
  if (start.list.size() != 1 || start.list[0].length >= std::min(state.now[role].size, other.size))
    return false;
  const Node prefix{.size = start.list[0].length, .digest = start.list[0].digest};
  return TRY(sides[opposite(role)]->chunks({path, prefix.size, 0, prefix}).take()).has_prefix;
}

}  // namespace

Result<size_t> recover_unflushed(SyncState& sync_state, Baseline& baseline, Both<bool> crashed,
                                 Both<Side*> sides) {
  const auto is_suspect = [&](const PathState& state, Role role) {
    return crashed[role] && !state.base.left_alone && !state.now[role].is_unsyncable() &&
           state.content_changed(role) && !state.now.host.same_content(state.now.sandbox);
  };
  // For each suspect path, the sides that have nothing there, or nothing new.
  std::map<RelPath, Both<bool>> behind;
  TRY(baseline.read_journal([&](const RelPath& path, const BaselineEntry& earlier) {
    const PathState& state = sync_state.at(path);
    // An earlier recovery has decided this path, and its entry is no version that both sides had.
    if (!state.base.nodes.host.same_content(state.base.nodes.sandbox)) return;
    for (const Role role : {Role::kHost, Role::kSandbox})
      if (is_suspect(state, role))
        behind[path][role] |= state.now[role].absent() ||
                              is_remnant_of(state.base.nodes[role], state.now[role]) ||
                              is_remnant_of(earlier.nodes[role], state.now[role]);
  }));
  // The journal may lack a path: a program's own save can be lost before sync sees it, and a crash
  // of the host can lose the journal's latest entries.
  size_t queries = 0;
  std::set<RelPath> torn;  // so the other side has all that is left of them
  for (const Row* row : sync_state.dirty()) {
    const auto& [path, state] = *row;
    for (const Role role : {Role::kHost, Role::kSandbox}) {
      if (!is_suspect(state, role)) continue;
      // Equal times tell which copy is damaged only if the other one cannot be.
      const Role other = opposite(role);
      const bool other_is_sound = !crashed[other] && state.content_changed(other);
      if (state.now[role].is_empty_file() ||
          (other_is_sound && is_remnant_of(state.now[other], state.now[role]))) {
        behind[path][role] = true;
      } else if (++queries <= kMaxPrefixQueries && TRY(is_torn(*row, role, sides))) {
        behind[path][role] = true;
        torn.insert(path);
      }
    }
  }

  for (const auto& [path, is_behind] : behind) {
    const PathState& state = sync_state.at(path);
    const Role winner = is_behind.host ? Role::kSandbox : Role::kHost;
    const bool is_sound =
        !state.now[winner].is_empty_file() && (!is_suspect(state, winner) || torn.contains(path));
    if (is_behind.host != is_behind.sandbox && is_sound)
      let_win(winner, path, sync_state);
    else
      sync_state.set_base(path, {.supplied = state.base.supplied});
  }
  return behind.size();
}

void renew_digests(SyncState& sync_state) {
  for (const Row* row : Rows(sync_state.dirty().begin(), sync_state.dirty().end())) {
    const auto& [path, state] = *row;
    const Result<RelPath> log_path = RelPath::parse(path.str() + "-wal");
    BaselineEntry entry = state.base;
    for (const Role role : {Role::kHost, Role::kSandbox}) {
      const Node& now = state.now[role];
      Node& base = entry.nodes[role];
      const Node log = log_path ? sync_state.at(*log_path).base.nodes[role] : Node();
      const bool is_untouched =
          log.is_file()
              ? now.mtime_ns == std::max(base.mtime_ns, log.mtime_ns)
              : now.size >= kLargeFile && now.size == base.size && now.mtime_ns == base.mtime_ns;
      if (is_untouched && now.is_file() && base.is_file() && now.mode == base.mode) base = now;
    }
    if (entry != state.base) sync_state.set_base(path, entry);
  }
}

Result<bool> resolve_prefixes(const Rows& conflicts, SyncState& sync_state, Both<Side*> sides) {
  std::vector<std::pair<const Row*, Future<Chunks>>> queries;
  for (const Row* row : conflicts) {
    const auto& [path, state] = *row;
    if (!may_be_prefix(state) || queries.size() == kMaxPrefixQueries) continue;
    const Node& shorter = state.now[opposite(longer_side(state))];
    queries.emplace_back(row, sides[longer_side(state)]->chunks(
                                  {.path = path, .length = shorter.size, .prefix = shorter}));
  }
  bool found = false;
  for (const auto& [row, answer] : queries) {
    if (!TRY(answer.take()).has_prefix) continue;
    let_win(longer_side(row->second), row->first, sync_state);
    found = true;
  }
  return found;
}

}  // namespace hermitfs::sync
