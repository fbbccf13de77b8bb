#include "tree/workspace_events.h"

#include <poll.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <list>
#include <thread>
#include <utility>

#include "base/clock.h"
#include "base/io.h"
#include "base/text.h"
#include "tree/temp_name.h"
#include "tree/watcher.h"

namespace hermitfs {
namespace {

// Watches on folders that were only looked at. They come out of the user's limit, which sync and
// the watching programs need too.
size_t max_spare_watches() {
  static const size_t kLimit = std::max<size_t>(4096, inotify_watch_share());
  return kLimit;
}
// So many are not worth giving back.
constexpr size_t kFewWatches = 2048;
constexpr size_t kMaxUnreportedEvents = 65536;
// A busy writer wakes the thread this often, not at every write.
constexpr auto kEventPause = 5ms;
// File times lag behind the clock by up to one tick.
constexpr std::chrono::nanoseconds kFileClockLag = 20ms;

class InotifyEvents final : public WorkspaceEvents {
 public:
  InotifyEvents(std::shared_ptr<PinnedTree> workspace, ShowsPath shows,
                std::function<void()> on_changes)
      : workspace_(std::move(workspace)),
        shows_(std::move(shows)),
        on_changes_(std::move(on_changes)) {}

  void report_to(EventSink* sink) override {
    thread_ = {};
    const Lock reporting(report_mutex_);
    const Lock lock(mutex_);
    sink_ = sink;
    watcher_.reset();
    if (sink == nullptr) return;
    const int fd = watcher_.emplace(workspace_).fd();
    thread_ = std::jthread([this, fd](const std::stop_token& stop) { run(fd, stop); });
  }

  void listen(const RelPath& folder) override {
    const Lock lock(mutex_);
    if (sink_ == nullptr) return;
    collect();  // the watch that has this path may be on a folder that is gone
    if (watcher_->watches_entries(folder)) return;
    const size_t spare = watcher_->size() - std::min(kept_, watcher_->size());
    const bool watched = spare < max_spare_watches() && watcher_->watch(folder);
    if (!watched) begin_gap(wall_clock_ns());
    if (spare == max_spare_watches() / 2) sink_->review_watches();
  }

  bool watches(const RelPath& folder) override {
    const Lock lock(mutex_);
    return watcher_ && watcher_->watches_entries(folder);
  }

  Changes take_changes() override {
    const Lock lock(mutex_);
    if (!watcher_) return {};
    collect();
    Changes taken = std::exchange(changes_, {});
    for (const OwnChange& own : own_changes_)
      if (own.call == OwnCall::kNames)
        for (const RelPath& path : own.paths) changes_.insert(taken.extract(path));
    return taken;
  }

  void shed_watches() override {
    const Lock lock(mutex_);
    sheds_ = sink_ != nullptr && watcher_->size() >= kept_ + kFewWatches;
    if (sheds_) sink_->review_watches();
  }

  bool keep(const std::set<RelPath>& folders) override {
    Lock lock(mutex_);
    if (sink_ == nullptr) return false;
    collect();
    const int64_t since_ns = gap_start_ns_.value_or(wall_clock_ns()) - kFileClockLag.count();
    // A program may be adding its watch just now, so a gap ends only at the second call after it.
    if (!std::exchange(gap_is_new_, false)) gap_start_ns_.reset();
    kept_ = folders.size();
    if (std::exchange(sheds_, false) || watcher_->size() >= kept_ + max_spare_watches() / 2) {
      watcher_->keep_only(folders);
      note_all_unwatched();
      gap_start_ns_ = gap_start_ns_.value_or(wall_clock_ns());
    }
    const bool again = gap_start_ns_.has_value();
    lock.unlock();
    for (const RelPath& folder : folders)
      if (resume(folder)) report_changes_since(folder, since_ns);
    return again;
  }

  std::shared_ptr<void> own_change(std::vector<RelPath> paths, OwnCall call) override {
    if (call == OwnCall::kNames) report();  // whatever else happened to these names comes first
    const Lock lock(mutex_);
    if (sink_ == nullptr) return nullptr;
    collect();
    const auto own = own_changes_.insert(own_changes_.end(), {std::move(paths), call});
    return {this, [this, own](void*) {
              const Lock ending(mutex_);
              if (watcher_) collect();
              if (own->call == OwnCall::kNames && !changes_.empty()) wakeup_.notify();
              own_changes_.erase(own);
            }};
  }

 private:
  using Kind = PathEvent::Kind;

  struct OwnChange {
    std::vector<RelPath> paths;
    OwnCall call = OwnCall::kNames;

    bool explains(const PathEvent& event) const {
      const bool fits = call == OwnCall::kClose ? event.kind == Kind::kClosed
                                                : call == OwnCall::kNames || !event.changes_names();
      return fits && std::ranges::count(paths, event.path) > 0;
    }
  };

  void run(int inotify, const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { wakeup_.notify(); });
    std::array<pollfd, 2> ready{{{inotify, POLLIN, 0}, {wakeup_.fd(), POLLIN, 0}}};
    while (!stop.stop_requested()) {
      ::poll(ready.data(), ready.size(), -1);
      wakeup_.clear();
      report();
      std::this_thread::sleep_for(kEventPause);
    }
  }

  void begin_gap(int64_t start_ns) REQUIRES(mutex_) {
    gap_start_ns_ = std::min(start_ns, gap_start_ns_.value_or(start_ns));
    if (!std::exchange(gap_is_new_, true)) sink_->review_watches();
  }

  // Empties inotify's queue, which tells the mount's own changes from those before and after.
  void collect() REQUIRES(mutex_) {
    const int64_t previous_ns = std::exchange(collected_ns_, wall_clock_ns());
    Watcher::Hints hints = watcher_->take(true, true);
    if (hints.lost || std::max(unreported_.size(), changes_.size()) > kMaxUnreportedEvents) {
      watcher_->keep_only({});
      note_all_unwatched();
      return begin_gap(previous_ns);
    }
    if (changes_.empty() && !hints.paths.empty()) wakeup_.notify();
    note_changes(hints);
    const size_t before = unreported_.size();
    for (PathEvent& event : hints.events) {
      const auto explains = [&](const OwnChange& own) { return own.explains(event); };
      if (std::ranges::none_of(own_changes_, explains)) unreported_.push_back(std::move(event));
    }
    if (before == 0 && !unreported_.empty()) wakeup_.notify();
  }

  void note_all_unwatched() REQUIRES(mutex_) {
    changes_ = {{RelPath(), {.unwatched = true}}};
    wakeup_.notify();
  }

  void note_changes(const Watcher::Hints& hints) REQUIRES(mutex_) {
    for (const auto& [from, to] : hints.moves) {
      // A name that has changed below it, and is not taken yet, would be looked for at its old
      // path.
      const auto below = changes_.lower_bound(from);
      const bool has_changes = below != changes_.end() && from.contains(below->first);
      changes_[to].renamed = true;
      changes_[to].unwatched |= has_changes;
    }
    for (const auto& [path, hint] : hints.paths) {
      Change& change = changes_[path];
      change.renamed |= hint.renamed;
      change.unwatched |= hint.renamed;
    }
  }

  void report() {
    const Lock reporting(report_mutex_);
    Lock lock(mutex_);
    EventSink* const sink = sink_;
    if (sink == nullptr) return;
    collect();
    std::vector<PathEvent> events = std::exchange(unreported_, {});
    lock.unlock();
    // The kernel is about to forget the names that are gone, so the sink follows without delay.
    events = as_shown(std::move(events));
    on_changes_();
    if (!events.empty()) sink->happened(events);
  }

  bool is_shown(const RelPath& path, bool is_folder) const {
    return !is_temp_name(path.name()) && shows_(path, is_folder);
  }

  // Sync writes under a temporary name. It renames a new file into place, and exchanges a changed
  // one with the old, which inotify reports as two moves.
  std::vector<PathEvent> as_shown(std::vector<PathEvent> events) const {
    std::vector<PathEvent> shown;
    for (size_t at = 0; at < events.size(); ++at) {
      PathEvent& event = events[at];
      const bool shows_source = event.from && is_shown(*event.from, event.is_folder);
      if (!is_shown(event.path, event.is_folder)) {
        if (shows_source && !workspace_->stat(*event.from))
          shown.push_back({Kind::kRemoved, *event.from, event.is_folder});
      } else if (!event.from || shows_source) {
        shown.push_back(std::move(event));
      } else {
        const bool exchanged = at + 1 < events.size() && events[at + 1].from == event.path &&
                               events[at + 1].path == event.from;
        shown.push_back({exchanged ? Kind::kMovedIn : Kind::kCreated, event.path, event.is_folder});
        if (!event.is_folder) add_write(shown, event.path);
        if (exchanged) ++at;
      }
    }
    return shown;
  }

  static void add_write(std::vector<PathEvent>& events, const RelPath& path) {
    events.push_back({Kind::kWritten, path});
    events.push_back({Kind::kClosed, path});
  }

  // True if the folder had no watch, and has one now.
  bool resume(const RelPath& folder) {
    const Lock lock(mutex_);
    if (!watcher_ || watcher_->watches_entries(folder)) return false;
    if (watcher_->watch(folder)) return true;
    if (workspace_->stat(folder) && !std::exchange(has_warned_, true))
      spdlog::warn(
          "programs that watch the mount miss changes in {}/{}: it is on a network filesystem, or "
          "a limit in /proc/sys/fs/inotify is too low",
          printable(workspace_->root_path()), printable(folder.str()));
    return false;
  }

  // The times tell what was made or changed, but only that something may have been removed.
  void report_changes_since(const RelPath& folder, int64_t since_ns) {
    std::vector<PathEvent> events;
    const Status listed = workspace_->for_each(folder, [&](const Entry& entry) -> Status {
      if (events.size() > kMaxUnreportedEvents) return Error{E2BIG, {}};
      if (entry.attr.ctime_ns < since_ns) return {};
      const RelPath path = TRY(folder.child(entry.name));
      if (entry.attr.id.birth_ns >= since_ns)
        events.push_back({Kind::kCreated, path, entry.attr.is_folder()});
      if (entry.attr.is_file()) add_write(events, path);
      return {};
    });
    if (const auto attr = workspace_->stat(folder); !listed || !attr || attr->ctime_ns >= since_ns)
      events.push_back({Kind::kMissed, folder, true});
    Lock lock(mutex_);
    std::ranges::move(events, std::back_inserter(unreported_));
    lock.unlock();
    report();
  }

  const std::shared_ptr<PinnedTree> workspace_;
  const ShowsPath shows_;
  const std::function<void()> on_changes_;
  EventFd wakeup_;

  Mutex report_mutex_;  // keeps the reports in order; taken before `mutex_`
  Mutex mutex_;
  EventSink* sink_ GUARDED_BY(mutex_) = nullptr;
  std::optional<Watcher> watcher_ GUARDED_BY(mutex_);  // while there is a sink
  std::vector<PathEvent> unreported_ GUARDED_BY(mutex_);
  Changes changes_ GUARDED_BY(mutex_);
  bool sheds_ GUARDED_BY(mutex_) = false;
  std::list<OwnChange> own_changes_ GUARDED_BY(mutex_);
  size_t kept_ GUARDED_BY(mutex_) = 0;
  int64_t collected_ns_ GUARDED_BY(mutex_) = wall_clock_ns();
  // Since when a folder that is watched on the mount may have had no watch here.
  std::optional<int64_t> gap_start_ns_ GUARDED_BY(mutex_);
  bool gap_is_new_ GUARDED_BY(mutex_) = false;
  bool has_warned_ GUARDED_BY(mutex_) = false;

  std::jthread thread_;
};

}  // namespace

std::unique_ptr<WorkspaceEvents> make_workspace_events(std::shared_ptr<PinnedTree> workspace,
                                                       ShowsPath shows,
                                                       std::function<void()> on_changes) {
  return std::make_unique<InotifyEvents>(std::move(workspace), std::move(shows),
                                         std::move(on_changes));
}

}  // namespace hermitfs
