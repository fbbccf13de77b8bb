#include "sync/wipe_guard.h"

#include <array>
#include <unordered_set>

#include "policy/default_rules.h"
#include "sync/reconcile.h"

namespace hermitfs::sync {
namespace {

using namespace std::string_view_literals;

constexpr std::array kDependencyNames{"node_modules"sv, "bower_components"sv,
                                      "__pycache__"sv,  "site-packages"sv,
                                      ".venv"sv,        "venv"sv};
// Of a `vendor` folder that Go or Composer filled.
constexpr std::array kVendorMarkers{"modules.txt"sv, "autoload.php"sv};

// Finds the folders that a package manager can make again. Their many files would hide the loss of
// a project's own, and reinstalling them is no wipe.
class DependencyFolders {
 public:
  explicit DependencyFolders(const SyncState& sync_state) : sync_state_(sync_state) {}

  bool hold(const RelPath& path) {
    RelPath folder = path.parent();
    if (folder == latest_folder_) return latest_answer_;
    latest_folder_ = folder;
    while (!folder.is_root() && !is_one(folder)) folder = folder.parent();
    return latest_answer_ = !folder.is_root();
  }

 private:
  // A marker counts only if it is guarded, or the sandbox could plant one to disarm the guard.
  bool is_one(const RelPath& folder) const {
    const auto has = [&](std::string_view marker) {
      const Result<RelPath> path = folder.child(marker);
      return path && is_guarded(sync_state_.at(*path));
    };
    return std::ranges::find(kDependencyNames, folder.name()) != kDependencyNames.end() ||
           std::ranges::any_of(kDependencyMarkers, has) ||
           (folder.name() == "vendor" && std::ranges::any_of(kVendorMarkers, has));
  }

  const SyncState& sync_state_;
  RelPath latest_folder_;  // siblings mostly come in a row
  bool latest_answer_ = false;
};

// What `rm -rf *` leaves behind.
bool is_hidden(const RelPath& path) { return path.str().starts_with('.'); }

// Those of `rows` that have content on that side, sorted by digest.
template <class Range>
Rows by_content(const Range& rows, Role role) {
  Rows sorted;
  for (const Row* row : rows)
    if (row->second.now[role].has_content()) sorted.push_back(row);
  std::stable_sort(sorted.begin(), sorted.end(), [role](const auto* a, const auto* b) {
    return a->second.now[role].digest < b->second.now[role].digest;
  });
  return sorted;
}

}  // namespace

// What some removals would cost the host. Moves are no loss.
struct WipeGuard::Losses {
  size_t files = 0;
  size_t old_files = 0;                    // of those, that did not only just come down
  std::unordered_set<const Row*> guarded;  // of those, outside dependency folders
  Rows move_targets;                       // the new names of guarded files
};

WipeGuard::Losses WipeGuard::assess(const Rows& removals) const {
  Losses losses;
  if (removals.empty()) return losses;
  DependencyFolders dependencies(sync_state_);
  const Rows arrived = by_content(sync_state_.arrivals(), Role::kSandbox);
  auto arrival = arrived.begin();
  for (const Row* removal : by_content(removals, Role::kHost)) {
    const auto& [path, state] = *removal;
    const Digest& digest = state.now.host.digest;
    const bool guarded = is_guarded(state);
    const bool counts = guarded && !dependencies.hold(path);
    while (arrival != arrived.end() && (*arrival)->second.now.sandbox.digest < digest) ++arrival;
    // In a dependency folder, a moved file would be guarded no longer.
    if (arrival != arrived.end() && (*arrival)->second.now.sandbox.digest == digest &&
        !(counts && dependencies.hold((*arrival)->first))) {
      if (guarded) losses.move_targets.push_back(*arrival);
      ++arrival;
      continue;
    }
    ++losses.files;
    if (counted_.contains(path)) continue;
    if (guarded || !sync_state_.arrivals().contains(removal)) ++losses.old_files;
    if (counts) losses.guarded.insert(removal);
  }
  return losses;
}

WipeGuard::Remainder WipeGuard::count_remainder(const Losses& losses, uint64_t enough) const {
  Remainder left;
  DependencyFolders dependencies(sync_state_);
  const auto count = [&](const RelPath& path) {
    if (counted_.contains(path) || dependencies.hold(path)) return true;
    ++left.files;
    left.visible += is_hidden(path) ? 0 : 1;
    return left.files < enough || left.visible == 0;
  };
  if (survivors_) return survivors_(count), left;
  for (const Row& row : sync_state_.rows())
    if (is_guarded(row.second) && row.second.now.host.has_content() &&
        !losses.guarded.contains(&row) && !count(row.first))
      break;
  return left;
}

bool WipeGuard::is_wipe(const Losses& losses) const {
  if (losses.guarded.empty()) return false;
  // Once held, they are not let through just because the host has supplied more since.
  if (state_.holding) return true;
  const uint64_t lost = state_.lost + losses.guarded.size();
  if (lost == 1) return false;
  const Remainder left = count_remainder(losses, lost);
  const bool takes_visible =
      !std::ranges::all_of(losses.guarded, [](const Row* row) { return is_hidden(row->first); });
  return (lost > kFreeLosses && left.files < lost) || (takes_visible && left.visible == 0);
}

bool WipeGuard::admit_loss(const RelPath& path) {
  const auto row = sync_state_.rows().find(path);
  if (row == sync_state_.rows().end() || !is_guarded(row->second) || counted_.contains(path) ||
      !row->second.now.host.has_content() || DependencyFolders(sync_state_).hold(path))
    return true;
  if (admissible_ > 0) {
    --admissible_;
  } else {
    const Losses loss{.guarded = {&*row}};
    if (is_wipe(loss)) return false;
    // Counting anew for each file would take quadratic time.
    const uint64_t lost = state_.lost + 1;
    const Remainder left = count_remainder(loss, 3 * lost);
    if (left.files > lost && left.visible > 0)
      admissible_ = std::min((left.files - lost) / 2, left.visible - 1);
  }
  ++state_.lost;
  counted_.insert(path);
  return true;
}

bool WipeGuard::allows(const Rows& removals, bool accepted) {
  std::erase_if(counted_,
                [this](const RelPath& path) { return !loses_content(sync_state_.at(path)); });
  admissible_ = 0;
  const Losses losses = assess(removals);
  state_.holding = !accepted && is_wipe(losses);
  held_files_ = state_.holding ? losses.files : 0;
  if (state_.holding) return false;

  state_.lost = accepted ? 0 : state_.lost + losses.guarded.size();
  removed_files_ += losses.old_files;
  for (const Row* row : losses.guarded) counted_.insert(row->first);
  sync_state_.arrivals().clear();
  for (const Row* target : losses.move_targets)
    sync_state_.set_base(target->first, {.nodes = target->second.base.nodes, .supplied = true});
  return true;
}

Rows WipeGuard::allowed_early(const Rows& removals) {
  Rows deletions = unguarded_deletions(removals);
  if (deletions.empty() || is_wipe(assess(removals))) return {};
  removed_files_ += assess(deletions).old_files;
  return deletions;
}

}  // namespace hermitfs::sync
