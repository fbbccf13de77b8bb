#include "sync/recovery.h"

#include <map>
#include <set>

namespace hermitfs::sync {
namespace {

// What a power cut leaves of a file is whole pages.
constexpr uint64_t kPageSize = 4096;
constexpr size_t kMostPrefixQueries = 256;

// Rewrites an agreement so that only `winner` seems to have changed the path.
void let_win(Role winner, const RelPath& path, SyncState& sync_state) {
  const Row& row = sync_state.at(path);
  const Node& losing = row.now[opposite(winner)];
  Agreement agreement{.supplied = row.agreed.supplied};
  agreement.nodes[opposite(winner)] = losing;
  agreement.nodes[winner] = row.now[winner].absent() ? losing : Node();
  sync_state.agree(path, agreement);
}

// An edit moves a file's time. The same time with other bytes means that they missed the disk.
bool is_remnant_of(const Node& version, const Node& found) {
  return found.same_content(version) ||
         (found.is_file() && version.is_file() && found.mtime_ns == version.mtime_ns &&
          found.size <= version.size);
}

Role longer_side(const Row& row) {
  return row.now.host.size > row.now.sandbox.size ? Role::kHost : Role::kSandbox;
}

// A file that was made shorter on purpose is an edit like any other.
bool may_be_prefix(const Row& row) {
  const Role shorter = opposite(longer_side(row));
  const uint64_t size = row.now[shorter].size;
  return !row.agreed.foreign && row.now.host.is_file() && row.now.sandbox.is_file() &&
         row.now.host.size != row.now.sandbox.size &&
         (size > row.agreed.nodes[shorter].size || size % kPageSize == 0);
}

// Whether the file on that side is the start of the other's, with zeros in place of the rest.
Result<bool> is_torn(const SyncState::Line& line, Role role, Both<Side*> sides) {
  const auto& [path, row] = line;
  const Node& other = row.now[opposite(role)];
  if (!row.now[role].is_file() || !other.is_file()) return false;
  const ChunkQuery trimmed{.path = path, .length = row.now[role].size, .trims_zeros = true};
  const Chunks start = TRY(sides[role]->chunks(trimmed).take());
  if (start.list.size() != 1 || start.list[0].length >= std::min(row.now[role].size, other.size))
    return false;
  const Node prefix{.size = start.list[0].length, .digest = start.list[0].digest};
  return TRY(sides[opposite(role)]->chunks({path, prefix.size, 0, prefix}).take()).has_prefix;
}

}  // namespace

Result<size_t> distrust_unflushed(SyncState& sync_state, Baseline& baseline, Both<bool> crashed,
                                  Both<Side*> sides) {
  const auto is_suspect = [&](const Row& row, Role role) {
    return crashed[role] && !row.agreed.foreign && !row.now[role].stays() &&
           row.content_changed(role) && !row.now.host.same_content(row.now.sandbox);
  };
  // For each suspect path, the sides that have nothing there, or nothing new.
  std::map<RelPath, Both<bool>> behind;
  TRY(baseline.read_journal([&](const RelPath& path, const Agreement& earlier) {
    const Row& row = sync_state.at(path);
    // An earlier recovery has decided this path, and its entry is no version that both sides had.
    if (!row.agreed.nodes.host.same_content(row.agreed.nodes.sandbox)) return;
    for (const Role role : {Role::kHost, Role::kSandbox})
      if (is_suspect(row, role))
        behind[path][role] |= row.now[role].absent() ||
                              is_remnant_of(row.agreed.nodes[role], row.now[role]) ||
                              is_remnant_of(earlier.nodes[role], row.now[role]);
  }));
  // The journal may lack a path: a program's own save can be lost before sync sees it, and the
  // host's crash takes the journal's end along.
  size_t queries = 0;
  std::set<RelPath> torn;  // so the other side has all that is left of them
  for (const SyncState::Line* line : sync_state.open()) {
    const auto& [path, row] = *line;
    for (const Role role : {Role::kHost, Role::kSandbox}) {
      if (!is_suspect(row, role)) continue;
      // Equal times tell which copy is damaged only if the other one cannot be.
      const Role other = opposite(role);
      const bool other_is_sound = !crashed[other] && row.content_changed(other);
      if (row.now[role].is_empty_file() ||
          (other_is_sound && is_remnant_of(row.now[other], row.now[role]))) {
        behind[path][role] = true;
      } else if (++queries <= kMostPrefixQueries && TRY(is_torn(*line, role, sides))) {
        behind[path][role] = true;
        torn.insert(path);
      }
    }
  }

  for (const auto& [path, is_behind] : behind) {
    const Row& row = sync_state.at(path);
    const Role winner = is_behind.host ? Role::kSandbox : Role::kHost;
    const bool is_sound =
        !row.now[winner].is_empty_file() && (!is_suspect(row, winner) || torn.contains(path));
    if (is_behind.host != is_behind.sandbox && is_sound)
      let_win(winner, path, sync_state);
    else
      sync_state.agree(path, {.supplied = row.agreed.supplied});
  }
  return behind.size();
}

void renew_digests(SyncState& sync_state) {
  for (const SyncState::Line* line :
       SyncState::Lines(sync_state.open().begin(), sync_state.open().end())) {
    const auto& [path, row] = *line;
    const Result<RelPath> log_path = RelPath::parse(path.str() + "-wal");
    Agreement agreement = row.agreed;
    for (const Role role : {Role::kHost, Role::kSandbox}) {
      const Node& now = row.now[role];
      Node& agreed = agreement.nodes[role];
      const Node log = log_path ? sync_state.at(*log_path).agreed.nodes[role] : Node();
      const bool is_untouched = log.is_file()
                                    ? now.mtime_ns == std::max(agreed.mtime_ns, log.mtime_ns)
                                    : now.size >= kLargeFile && now.size == agreed.size &&
                                          now.mtime_ns == agreed.mtime_ns;
      if (is_untouched && now.is_file() && agreed.is_file() && now.mode == agreed.mode)
        agreed = now;
    }
    if (agreement != row.agreed) sync_state.agree(path, agreement);
  }
}

Result<bool> resolve_prefixes(const SyncState::Lines& conflicts, SyncState& sync_state,
                              Both<Side*> sides) {
  std::vector<std::pair<const SyncState::Line*, Future<Chunks>>> queries;
  for (const SyncState::Line* line : conflicts) {
    const auto& [path, row] = *line;
    if (!may_be_prefix(row) || queries.size() == kMostPrefixQueries) continue;
    const Node& shorter = row.now[opposite(longer_side(row))];
    queries.emplace_back(line, sides[longer_side(row)]->chunks(
                                   {.path = path, .length = shorter.size, .prefix = shorter}));
  }
  bool found = false;
  for (const auto& [line, answer] : queries) {
    if (!TRY(answer.take()).has_prefix) continue;
    let_win(longer_side(line->second), line->first, sync_state);
    found = true;
  }
  return found;
}

}  // namespace hermitfs::sync
