#include "agent/change_feed.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <ranges>

namespace hermitfs {
namespace {

// Entries sent for one request, unless its first folder alone has more.
constexpr size_t kListBudget = 4096;
// A busy writer is reported this often, not at every write.
constexpr auto kReportPause = 5ms;
constexpr auto kRootCheckPeriod = 10s;
// The host is asked for its idle folders every ten minutes, and every two while watches are short.
constexpr auto kReviewPeriod = 2min;
constexpr int kUnhurriedReviewRounds = 5;
constexpr size_t kMaxUnwatchedInEvent = 4096;
constexpr const char* kMountTable = "/proc/self/mountinfo";

size_t weight_of(const std::string& name, const Attr& attr) {
  return 100 + name.size() + attr.target.size();
}

}  // namespace

ChangeFeed::ChangeFeed(Agent& agent, std::shared_ptr<PinnedTree> tree)
    : agent_(agent),
      tree_(std::move(tree)),
      watcher_(tree_),
      mount_table_(::open(kMountTable, O_RDONLY | O_CLOEXEC)),
      mounts_(mounts_inside()) {
  listen();
  after(kRootCheckPeriod, [this] { check_root_and_space(); });
  after(kReviewPeriod, [this] { review_watches(1); });
  if (!mount_table_) return;
  agent_.loop().watch(mount_table_.get(), POLLPRI, [this] {
    const Digest now = mounts_inside();
    if (std::exchange(mounts_, now) != now || !tree_->check_root()) reset_watches();
  });
}

ChangeFeed::~ChangeFeed() {
  agent_.loop().unwatch(watcher_->fd());
  agent_.loop().unwatch(hard_links_.fd());
  agent_.loop().unwatch(mount_table_.get());
}

void ChangeFeed::after(Clock::duration delay, std::function<void()> callback) {
  agent_.loop().after(delay, [alive = std::weak_ptr(alive_), callback = std::move(callback)] {
    if (!alive.expired()) callback();
  });
}

void ChangeFeed::listen() {
  if (watcher_->fd() < 0) return;
  agent_.loop().watch(watcher_->fd(), POLLIN, [this] {
    if (!agent_.server().congested()) report();
    agent_.loop().unwatch(watcher_->fd());
    after(kReportPause, [this] { listen(); });
  });
}

Digest ChangeFeed::mounts_inside() const {
  const auto table = read_file(kMountTable, 64 << 20);
  Hasher hasher;
  for (const auto part : std::views::split(table ? std::string_view(*table) : "", '\n'))
    if (const std::string_view line(part.begin(), part.end());
        line.find(' ' + tree_->root_path() + '/') != std::string_view::npos)
      hasher.add(line);
  return hasher.digest();
}

void ChangeFeed::reset_watches() {
  agent_.loop().unwatch(watcher_->fd());
  watcher_.emplace(tree_);
  listen();
  agent_.server().emit(msg::Changes{.lost = true});
}

void ChangeFeed::check_root_and_space() {
  if (!tree_->check_root()) reset_watches();
  const auto space = tree_->space();
  if (space && std::exchange(free_blocks_, space->free_blocks) != space->free_blocks)
    agent_.server().emit(msg::Changes{.space = *space});
  after(kRootCheckPeriod, [this] { check_root_and_space(); });
}

void ChangeFeed::review_watches(int round) {
  report_lapsed_links();
  const bool hurried = std::exchange(lacked_watch_, false);
  const std::chrono::seconds idle = kReviewPeriod * (hurried ? 1 : kUnhurriedReviewRounds);
  if (watcher_->fd() >= 0 && (hurried || round % kUnhurriedReviewRounds == 0))
    agent_.server().emit(msg::WatchReview{static_cast<uint32_t>(idle.count())});
  after(kReviewPeriod, [this, round] { review_watches(round + 1); });
}

void ChangeFeed::unwatch(const std::vector<RelPath>& folders) {
  Watcher::Hints hints;
  for (const RelPath& folder : folders) {
    watcher_->unwatch(folder);
    hints.paths[folder].renamed = true;
  }
  send(std::move(hints));
}

Status ChangeFeed::list(const msg::List& request) {
  size_t sent = 0;
  for (const msg::List::Wanted& wanted : request.folders) {
    std::vector<RelPath> below;
    const auto count = list_one(wanted, below);
    if (!count) note_read();
    if (!count && &wanted == &request.folders.front()) return count.error();
    sent += count ? *count + 1 : 0;
    for (size_t next = 0; next < below.size() && sent < kListBudget && !wanted.fingerprint; ++next)
      if (const auto more = list_one({below[next]}, below)) sent += *more + 1;
    if (sent >= kListBudget) break;
  }
  return {};
}

Result<size_t> ChangeFeed::list_one(const msg::List::Wanted& wanted, std::vector<RelPath>& found) {
  const PinnedTree::Burst burst(*tree_);
  const RelPath& folder = wanted.folder;
  msg::Listing page{.folder = folder, .watched = watcher_->watch(folder), .links_watched = true};
  page.attr = TRY(tree_->stat(folder));
  const auto watch = [&](Entry& entry) {
    Attr& attr = entry.attr;
    if (!page.watched || attr.problem != 0 || !(attr.is_folder() || attr.is_hard_linked())) return;
    const auto child = folder.child(entry.name);
    if (attr.is_hard_linked())
      page.links_watched = page.links_watched && child && watch_hard_link(*child, attr);
    if (child && attr.is_folder()) page.watched = watch_entry(*child, attr);
  };
  size_t count = 0;
  if (wanted.fingerprint) {
    uint64_t sum = 0;
    TRY(tree_->for_each(folder, [&](Entry entry) {
      watch(entry);
      sum += fingerprint(std::move(entry));
      return ++count, Status();
    }));
    page.unchanged = sum == *wanted.fingerprint;
  }
  if (!page.unchanged) {
    size_t weight = 0;
    TRY(tree_->for_each(folder, [&](Entry entry) {
      watch(entry);
      if (is_worth_listing_ahead(entry.attr) && found.size() < kListBudget)
        if (auto child = folder.child(entry.name)) found.push_back(std::move(*child));
      weight += weight_of(entry.name, entry.attr);
      page.entries.push_back(std::move(entry));
      if (weight >= kPieceSize) {
        agent_.server().emit(msg::Listing{folder, std::exchange(page.entries, {}), true});
        weight = 0;
      }
      return ++count, Status();
    }));
  }
  note_read();
  lacked_watch_ |= !page.watched;
  agent_.server().emit_batched(page);
  return count;
}

bool ChangeFeed::watch(const msg::Watch& request) {
  bool all = true;
  for (const RelPath& folder : request.folders)
    if (!watcher_->watches_entries(folder) && !watcher_->watch(folder) && tree_->stat(folder))
      all = false;
  return all;
}

std::optional<msg::Listing> ChangeFeed::list_empty(const RelPath& folder) {
  const bool watched = watcher_->watch(folder);
  const auto attr = tree_->stat(folder);
  if (!attr || !tree_->for_each(folder, [](const Entry&) { return Error{ENOTEMPTY, {}}; }))
    return std::nullopt;
  return msg::Listing{.folder = folder, .watched = watched, .attr = *attr};
}

// A folder's watch says nothing when a subfolder's entries, and so its times, change.
bool ChangeFeed::watch_entry(const RelPath& path, Attr& attr) {
  if (!watcher_->watch_times(path)) return false;
  if (auto since_watched = tree_->stat(path)) attr = std::move(*since_watched);
  return true;
}

bool ChangeFeed::watch_hard_link(const RelPath& path, Attr& attr) {
  const bool first = hard_links_.fd() < 0;
  const bool watched = hard_links_.watch(path, attr);
  if (first && hard_links_.fd() >= 0)
    agent_.loop().watch(hard_links_.fd(), POLLIN, [this] { report_lapsed_links(); });
  return watched;
}

void ChangeFeed::report_lapsed_links() {
  msg::Changes event;
  const std::vector<FileId> lapsed = hard_links_.take_lapsed();
  for (const FileId& id : lapsed) {
    event.unwatched.push_back(id);
    if (event.unwatched.size() == kMaxUnwatchedInEvent || &id == &lapsed.back())
      agent_.server().emit(std::exchange(event, {}));
  }
}

Watcher::Hints ChangeFeed::take_hints() {
  report_lapsed_links();
  return watcher_->take(!std::exchange(read_behind_events_, false), true);
}

std::vector<msg::Change> ChangeFeed::stat_hints(Watcher::Hints hints) {
  if (hints.lost) agent_.server().emit(msg::Changes{.lost = true});
  for (const auto& [from, to] : hints.moves) agent_.server().emit(msg::FolderMoved{from, to});
  for (const auto& [path, hint] : hints.paths)
    if (hint.renamed) hints.paths[path.parent()];
  std::vector<msg::Change> changes;
  for (const auto& [path, hint] : hints.paths) {
    auto attr = tree_->stat(path);
    if (!attr && attr.code() != ENOENT && attr.code() != ENOTDIR) {
      reset_watches();  // an unreadable name is not a removed one
      return {};
    }
    if (attr && attr->is_folder() && hint.renamed && !path.is_root() && !watch_entry(path, *attr))
      agent_.server().emit(msg::Changes{.lost = true});
    changes.push_back({path, std::nullopt, hint.written, hint.renamed});
    if (attr) changes.back().attr = std::move(*attr);
  }
  if (!changes.empty()) note_read();
  return changes;
}

void ChangeFeed::send(Watcher::Hints hints) {
  std::vector<PathEvent> events = std::move(hints.events);
  send(stat_hints(std::move(hints)), std::move(events));
}

void ChangeFeed::send(std::vector<msg::Change> changes, std::vector<PathEvent> events) {
  msg::Changes event;
  size_t weight = 0;
  for (msg::Change& change : changes) {
    weight += weight_of(change.path.str(), change.attr.value_or(Attr{}));
    const bool last = &change == &changes.back();
    event.changes.push_back(std::move(change));
    if (weight < kPieceSize && !last) continue;
    if (const auto space = tree_->space()) event.space = *space;
    agent_.server().emit(std::exchange(event, {}));
    weight = 0;
  }
  msg::Events page;
  for (PathEvent& next : events) {
    weight += 16 + next.path.str().size() + (next.from ? next.from->str().size() : 0);
    const bool is_last = &next == &events.back();
    page.events.push_back(std::move(next));
    if (weight < kPieceSize && !is_last) continue;
    agent_.server().emit(std::exchange(page, {}));
    weight = 0;
  }
}

void ChangeFeed::report() { send(take_hints()); }

void ChangeFeed::report_for_barrier() {
  Watcher::Hints hints = take_hints();
  hints.paths[{}];  // the host never waits for the root's attributes, so it cannot ask for them
  send(std::move(hints));
  agent_.server().emit(msg::Changes{.barrier = true});
}

void ChangeFeed::report_with_effects(const std::vector<RelPath>& paths, msg::Effects& effects,
                                     const std::optional<Watcher::Move>& rename) {
  Watcher::Hints hints = take_hints();
  // The host applies the effects after the other changes, so a move counts only if it came alone.
  const auto moves = std::exchange(hints.moves, {});
  const bool moved_alone = moves.size() == 1 && moves.front() == rename;
  for (const auto& [from, to] : moves) hints.paths[to].renamed |= !moved_alone;
  for (const RelPath& path : paths) hints.paths[path];
  std::vector<PathEvent> events = std::move(hints.events);
  std::vector<msg::Change> foreign;
  for (msg::Change& change : stat_hints(std::move(hints))) {
    const bool own_file =
        change.attr && std::ranges::any_of(effects.files, [&](const auto& step) {
          return step.after.id == change.attr->id && step.after.stamp() == change.attr->stamp();
        });
    if (own_file) change.written = false;
    // Our file under a name that the request did not give it is someone else's doing.
    const bool own = (own_file && !change.renamed) || std::ranges::count(paths, change.path) > 0;
    (own ? effects.changes : foreign).push_back(std::move(change));
  }
  for (msg::Change& change : effects.changes)
    if (rename && change.path == rename->second) change.renamed |= !moved_alone || !foreign.empty();
  std::erase_if(events, [&](const PathEvent& event) {
    return std::ranges::count(effects.changes, event.path, &msg::Change::path) > 0;
  });
  send(std::move(foreign), std::move(events));
  if (const auto space = tree_->space()) effects.space = *space;
}

}  // namespace hermitfs
