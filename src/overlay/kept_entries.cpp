#include "overlay/kept_entries.h"

#include <optional>
#include <utility>

#include "base/interrupt.h"

namespace hermitfs::overlay {
namespace {

// Git's files outside the work tree have no watch, and are checked this often.
constexpr auto kRulesCheckPeriod = 1s;
// Twice what the kernel keeps anything for, since it starts its count only when it has the answer.
constexpr auto kIdleTime = 2 * FolderCache::kLife;

bool may_be_kept(const Attr& attr) { return attr.problem == 0 && !attr.is_hard_linked(); }

}  // namespace

KeptEntries::KeptEntries(Sides& sides)
    : sides_(sides),
      events_(make_workspace_events(
          sides.workspace(),
          [this](const RelPath& path, bool is_folder) {
            const auto router = sides_.router(Router::Purpose::kRead);
            return router && router->crosses(path, is_folder ? S_IFDIR : S_IFREG);
          },
          [this] { report_changes(); })),
      thread_([this](const std::stop_token& stop) { run(stop); }) {
  sides.names().on_changed([this](const RelPath& path) {
    const Lock lock(mutex_);
    if (kernel_ == nullptr) return;
    kernel_->entry_changed(path, false);
    kernel_->doubt(path, false);
  });
}

void KeptEntries::report_to(LocalChanges* kernel) {
  if (kernel != nullptr) kernel->set_source([this] { report_changes(); });
  const Lock lock(mutex_);
  kernel_ = kernel;
}

int64_t KeptEntries::note_use() {
  Lock lock(mutex_);
  last_use_ = Clock::now();
  const bool was_idle = !std::exchange(in_use_, true);
  lock.unlock();
  if (was_idle) {
    check_rules();
    woken_.notify_all();
  }
  return wall_clock_ns();
}

// The watches must be older than the look at the disk, and than the rules' look too.
Result<Attr> KeptEntries::stat(const RelPath& path) {
  const int64_t since_ns = note_use();
  const bool is_watched = events_->watches(path);
  const bool is_in_watched = is_watched || events_->watches(path.parent());
  const Router router = TRY(sides_.router(Router::Purpose::kRead));
  Sides::Found found = TRY(sides_.find(router, path));
  const bool is_hosts = found.side == Side::kHost;
  Attr attr = sides_.as_shown(path, std::move(found));
  attr.watched = is_hosts && is_in_watched && may_be_kept(attr) &&
                 router.is_steady(path, attr.mode) &&
                 (!attr.is_folder() || is_watched || watch_unchanged(path, attr, since_ns));
  return attr;
}

Result<std::vector<Entry>> KeptEntries::list(const RelPath& folder) {
  const int64_t since_ns = note_use();
  const bool is_watched = events_->watches(folder);
  const Router router = TRY(sides_.router(Router::Purpose::kRead));
  bool is_steady = false;
  std::vector<Entry> entries = TRY(sides_.list(router, folder, &is_steady));
  for (auto& [name, attr] : entries)
    attr.watched = attr.watched && is_watched && may_be_kept(attr) &&
                   (!attr.is_folder() || watch_unchanged(*folder.child(name), attr, since_ns));
  if (!is_watched || !is_steady) {
    const Lock lock(mutex_);
    if (kernel_ != nullptr) kernel_->discard_listing(folder);
  }
  return entries;
}

// A folder's times and its verdict depend on its entries, so it needs a watch of its own. True if
// it has one now, and has not changed since before it was looked at.
bool KeptEntries::watch_unchanged(const RelPath& folder, const Attr& shown, int64_t since_ns) {
  events_->listen(folder);
  if (!shown.stamp().is_settled(since_ns) || !events_->watches(folder)) return false;
  const Result<Attr> now = sides_.workspace()->stat(folder);
  return now && now->stamp() == shown.stamp();
}

void KeptEntries::report_changes() {
  const Lock lock(mutex_);
  for (const auto& [path, change] : events_->take_changes())
    if (kernel_ != nullptr) report(path, change);
}

void KeptEntries::report(const RelPath& path, const WorkspaceEvents::Change& change) {
  if (steers_rules(path.name()) && (change.renamed || path.name() == kGitIgnoreName)) {
    kernel_->entry_changed(path.parent(), false);
    kernel_->doubt(path.parent(), false);
  } else if (path.str() == ".hermitignore") {
    kernel_->doubt({}, false);
  }
  if (!change.renamed && !change.unwatched) return kernel_->attributes_changed(path);

  // The disk is asked after the kernel's node is known, so that a newer node is never taken for
  // gone.
  std::optional<Result<Attr>> now;
  const bool is_gone = kernel_->check_name(path, [&](const FileId& id, uint32_t type) {
    const StoredId stored = sides_.identities().stored(id);
    const Result<Attr>& there = now.emplace(sides_.workspace()->stat(path));
    return stored.side == Side::kHost && !(there && there->is_same(stored.id, type));
  });
  const Result<Attr> there = now ? *now : sides_.workspace()->stat(path);
  kernel_->entry_changed(path, there && (there->is_folder() || there->is_symlink()));
  kernel_->doubt(path, change.unwatched && !is_gone);
  if (there && there->is_hard_linked())
    kernel_->file_changed(sides_.identities().shown({Side::kHost, there->id}));
}

void KeptEntries::check_rules() {
  const uint64_t revision = sides_.outer_rules_revision();
  const Lock lock(mutex_);
  if (std::exchange(rules_revision_, revision) != revision && kernel_ != nullptr)
    kernel_->doubt({}, false);
}

NodeTable::Folders KeptEntries::known_folders(const RelPath& top) {
  const Lock lock(mutex_);
  return kernel_ != nullptr ? kernel_->folders_within(top) : NodeTable::Folders();
}

void KeptEntries::catch_up() {
  report_changes();
  Lock lock(mutex_);
  if (!in_use_) return;
  lock.unlock();
  check_rules();
}

void KeptEntries::doubt_all() {
  const Lock lock(mutex_);
  if (kernel_ != nullptr) kernel_->doubt({}, false);
}

void KeptEntries::run(const std::stop_token& stop) {
  const InterruptScope scope([&] { return stop.stop_requested(); });
  const std::stop_callback wake(stop, [this] {
    const Lock lock(mutex_);
    woken_.notify_all();
  });
  for (;; check_rules()) {
    Lock lock(mutex_);
    if (in_use_ && Clock::now() - last_use_ > kIdleTime) {
      in_use_ = false;
      if (kernel_ != nullptr) kernel_->note_all_expired();
      events_->shed_watches();
    }
    while (!in_use_ && !stop.stop_requested()) woken_.wait(lock);
    if (!stop.stop_requested()) woken_.wait_for(lock, kRulesCheckPeriod);
    if (stop.stop_requested()) return;
  }
}

}  // namespace hermitfs::overlay
