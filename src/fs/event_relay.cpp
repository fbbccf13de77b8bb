#include "fs/event_relay.h"

#include <spdlog/spdlog.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <set>
#include <utility>

#include "base/maps.h"

namespace hermitfs {
namespace {

// Scans of /proc take a fiftieth of one core at most, beyond a first 50 ms that is saved up.
constexpr int kScanCostFactor = 50;
constexpr auto kSavedScanTime = 50ms * kScanCostFactor;
constexpr auto kLongestScanPause = 5s;
constexpr int kEventsBetweenScans = 64;

std::chrono::nanoseconds thread_cpu_time() {
  timespec used{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return std::chrono::nanoseconds(to_ns(used.tv_sec, used.tv_nsec));
}

// What a watch on the folder must ask for to hear of it; 0 for a kind that is not queued.
uint32_t inotify_mask_for(PathEvent::Kind kind) {
  switch (kind) {
    using enum PathEvent::Kind;
    case kCreated:
      return IN_CREATE;
    case kRemoved:
      return IN_DELETE;
    case kMovedIn:
    case kMovedOut:
      return IN_MOVE;
    case kWritten:
      return IN_MODIFY;
    case kClosed:
      return IN_CLOSE_WRITE;
    case kTouched:
      return IN_ATTRIB;
    default:
      return 0;
  }
}

}  // namespace

EventRelay::EventRelay(Filesystem& filesystem, Tree& tree, const std::string& mountpoint)
    : filesystem_(filesystem),
      nodes_(filesystem.nodes()),
      tree_(tree),
      source_(tree.events()),
      replayer_(filesystem, mountpoint) {}

void EventRelay::start(dev_t device) {
  if (source_ == nullptr) return;
  device_ = device;
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  source_->report_to(this);
}

void EventRelay::stop() {
  if (!thread_.joinable()) return;
  thread_ = {};
  source_->report_to(nullptr);
}

void EventRelay::pause() {
  const Lock lock(mutex_);
  paused_until_ = Clock::now() + 1s;
}

std::string EventRelay::problem() const {
  const Lock lock(mutex_);
  return problem_;
}

void EventRelay::note_caller(pid_t thread, uid_t user) {
  static const uid_t kOwnUser = ::geteuid();
  if (thread == 0 || (kOwnUser != 0 && user != kOwnUser)) has_hidden_callers_ = true;
}

std::shared_ptr<void> EventRelay::begin_name_change(std::initializer_list<Name> names) {
  if (source_ == nullptr) return nullptr;
  std::vector<RelPath> paths;
  for (const Name& name : names)
    if (auto path = nodes_.path(name)) paths.push_back(std::move(*path));
  return source_->own_change(std::move(paths), EventSource::OwnCall::kNames);
}

std::shared_ptr<void> EventRelay::change_file(NodeId node, EventSource::OwnCall call) {
  auto details = nodes_.details(node);
  if (source_ == nullptr || !details) return nullptr;
  return source_->own_change(std::move(details->paths), call);
}

void EventRelay::supersede(std::initializer_list<Name> names) {
  const Lock lock(mutex_);
  for (const Name& name : names) queue_.supersede(name, last_serial_);
}

void EventRelay::review_watches() {
  const Lock lock(mutex_);
  if (review_at_ == Clock::time_point()) return;
  review_at_ = Clock::time_point();
  changed_.notify_all();
}

void EventRelay::happened(const std::vector<PathEvent>& events) {
  const Lock lock(mutex_);
  const uint64_t before = last_serial_;
  for (const PathEvent& event : events) enqueue(event);
  if (last_serial_ != before) changed_.notify_all();
}

// What happens in a folder that the kernel does not know cannot be watched.
void EventRelay::enqueue(const PathEvent& event) {
  using enum PathEvent::Kind;
  if (event.kind == kMissed)
    if (const auto folder = find_folder(event.path)) missed_[*folder] = ++last_serial_;
  if (inotify_mask_for(event.kind) == 0) return;
  NodeEvent queued{event.kind, event.is_folder, name_of(event.path)};
  if (event.kind == kMovedIn && event.from) queued.from = name_of(*event.from);
  if (event.kind == kMovedOut) {
    queued.kind = kMovedIn;
    std::swap(queued.name, queued.from);
  }
  if (queued.name == queued.from) return;
  queued.serial = ++last_serial_;
  if (!queue_.add(queued, is_wanted(queued))) return note_missed(queued);

  if (!event.is_folder || !queued.name || !queued.from) return;
  if (queued.name->parent == queued.from->parent && renamed_.size() < EventQueue::kMaxEvents)
    if (const auto folder = find_folder(*event.from)) renamed_[*queued.name] = *folder;
}

// A folder that was removed is still found, since its watchers have yet to hear of its entries.
std::optional<NodeId> EventRelay::find_folder(const RelPath& path) const {
  NodeId at = kRootNode;
  for (const std::string_view part : path.names()) {
    const Name name{at, std::string(part)};
    const std::vector<NodeId> nodes = nodes_.present_and_former(name);
    if (const NodeId* renamed = find_ptr(renamed_, name))
      at = *renamed;
    else if (!nodes.empty())
      at = nodes.front();
    else
      return std::nullopt;
  }
  return S_ISDIR(nodes_.mode(at)) ? std::optional(at) : std::nullopt;
}

std::optional<EventRelay::Name> EventRelay::name_of(const RelPath& path) const {
  const auto folder = path.is_root() ? std::nullopt : find_folder(path.parent());
  return folder ? std::optional(Name{*folder, std::string(path.name())}) : std::nullopt;
}

uint32_t EventRelay::mask_of(NodeId node) const {
  if (has_hidden_callers_) return IN_ALL_EVENTS;
  const uint32_t* mask = find_ptr(watches_.masks, node);
  return mask == nullptr ? 0 : *mask;
}

bool EventRelay::is_wanted(const NodeEvent& event) const {
  const uint32_t mask = inotify_mask_for(event.kind);
  const bool changes_names = PathEvent{event.kind}.changes_names();
  for (const auto* name : {&event.name, &event.from}) {
    if (!*name) continue;
    if ((mask_of((*name)->parent) & mask) != 0) return true;
    if (!watches_.folders.contains((*name)->parent)) continue;
    for (const NodeId node : nodes_.present_and_former(**name))
      if (changes_names ? mask_of(node) != 0 || watches_.folders.contains(node)
                        : (mask_of(node) & mask) != 0)
        return true;
  }
  return false;
}

void EventRelay::note_missed(const NodeEvent& event) {
  for (const auto* name : {&event.name, &event.from}) {
    if (!*name) continue;
    missed_[(*name)->parent] = event.serial;
    for (const NodeId node : nodes_.present_and_former(**name)) missed_[node] = event.serial;
  }
}

void EventRelay::run(const std::stop_token& stop) {
  const InterruptScope scope([&] { return stop.stop_requested(); });
  const std::stop_callback wake(stop, [this] {
    const Lock lock(mutex_);
    changed_.notify_all();
  });
  // An event is dropped only after a scan that began later, so a watch is never too new to count.
  const auto scan_time = [this]() REQUIRES(mutex_) -> std::optional<Clock::time_point> {
    if (scanned_serial_ < last_serial_) return next_scan_;
    return review_at_ ? std::optional(std::max(*review_at_, next_scan_)) : std::nullopt;
  };
  while (!stop.stop_requested()) {
    Lock lock(mutex_);
    const uint64_t serial = last_serial_;
    const std::optional<Clock::time_point> due = scan_time();
    lock.unlock();
    if (due && *due <= Clock::now()) scan();
    int relayed = 0;
    while (relayed < kEventsBetweenScans && !stop.stop_requested() &&
           (relay_next() || relay_missed()))
      ++relayed;
    lock.lock();
    if (relayed > 0 || last_serial_ != serial || stop.stop_requested()) continue;
    if (queue_.empty()) renamed_.clear();
    std::optional<Clock::time_point> until = scan_time();
    if (paused_until_ != Clock::time_point()) until = paused_until_;
    if (until)
      changed_.wait_until(lock, *until);
    else
      changed_.wait(lock);
    if (paused_until_ <= Clock::now()) paused_until_ = {};
  }
}

void EventRelay::scan() {
  Lock lock(mutex_);
  const uint64_t serial = last_serial_;
  const bool reviews = review_at_ && *review_at_ <= Clock::now();
  if (reviews) review_at_.reset();
  lock.unlock();

  const auto started = thread_cpu_time();
  Watches found{scan_watches(device_)};
  std::vector<NodeId> left;
  for (const auto& [node, mask] : found.masks) {
    if (S_ISDIR(nodes_.mode(node))) left.push_back(node);
    for (const NodeId parent : nodes_.parents(node)) left.push_back(parent);
  }
  while (!left.empty()) {
    const NodeId folder = left.back();
    left.pop_back();
    if (found.folders.insert(folder).second)
      for (const NodeId parent : nodes_.parents(folder)) left.push_back(parent);
  }
  const std::unordered_set<NodeId> folders = found.folders;

  lock.lock();
  const bool is_news = folders != watches_.folders;
  watches_ = std::move(found);
  scanned_serial_ = serial;
  if (watches_.masks.empty() && !has_hidden_callers_) problem_.clear();
  queue_.decide(serial,
                [this](const NodeEvent& event) REQUIRES(mutex_) { return is_wanted(event); });
  std::erase_if(missed_, [&](const auto& entry) REQUIRES(mutex_) {
    return entry.second <= serial && mask_of(entry.first) == 0 && !folders.contains(entry.first);
  });
  lock.unlock();

  bool again = false;
  if (reviews || is_news) {
    std::set<RelPath> paths;
    for (const NodeId folder : folders)
      if (auto path = nodes_.path(folder)) paths.insert(std::move(*path));
    again = source_->keep(paths);
  }
  const auto cost = thread_cpu_time() - started;
  const auto now = Clock::now();
  lock.lock();
  if (again && !review_at_) review_at_ = now + 1s;
  next_scan_ = std::min<Clock::time_point>(
      std::max<Clock::time_point>(next_scan_, now - kSavedScanTime) + cost * kScanCostFactor,
      now + kLongestScanPause);
}

bool EventRelay::relay_next() {
  Lock lock(mutex_);
  const std::optional<NodeEvent> event =
      paused_until_ > Clock::now() ? std::nullopt : queue_.take();
  if (!event) return false;
  NodeEvent current = *event;
  if (queue_.is_superseded(event->name, event->serial)) current.name.reset();
  if (queue_.is_superseded(event->from, event->serial)) current.from.reset();
  lock.unlock();
  const Status outcome = current.name || current.from ? replay(current) : Status();
  lock.lock();
  // A file that is gone has an event of its own to come, and a read-only one cannot be opened.
  const bool needless = outcome.code() == ENOENT || event->kind == PathEvent::Kind::kClosed;
  if (!outcome && !needless) note_missed(*event);
  queue_.finish(*event);
  lock.unlock();
  if (outcome) record_outcome(outcome);
  return true;
}

bool EventRelay::relay_missed() {
  Lock lock(mutex_);
  const auto next = std::ranges::find_if(missed_, [this](const auto& entry) REQUIRES(mutex_) {
    return entry.second <= scanned_serial_;
  });
  if (next == missed_.end() || paused_until_ > Clock::now()) return false;
  const NodeId node = missed_.extract(next).key();
  const bool is_watched = mask_of(node) != 0;
  lock.unlock();
  if (is_watched) record_outcome(replayer_.touch(node));

  // The watcher of a file hears nothing of its folder, and the change may have been to that file.
  for (const NodeId file : nodes_.files_of(node)) {
    lock.lock();
    const bool is_file_watched = watches_.masks.contains(file);
    lock.unlock();
    if (is_file_watched) record_outcome(replayer_.touch(file));
  }
  return true;
}

Status EventRelay::replay(const NodeEvent& event) {
  using Call = Replayer::Call;
  Replayer::Step step{.is_folder = event.is_folder, .place = {event.name}};
  step.is_current = [this, event] {
    const Lock lock(mutex_);
    return !queue_.is_superseded(event.name, event.serial) &&
           !queue_.is_superseded(event.from, event.serial);
  };
  switch (event.kind) {
    using enum PathEvent::Kind;
    case kCreated:
      step.place.node = find_removed(event.name, event.is_folder);
      step.call = step.place.node == 0 ? Call::kMake : Call::kRename;
      break;
    case kRemoved:
      step.call = Call::kRemove;
      step.place.node = find_removed(event.name, event.is_folder);
      break;
    case kMovedIn:
      return replay_move(event, std::move(step));
    default:
      // The helper's lookup does not wait for the sandbox, so the Tree must have the answer ready.
      if (const auto path = nodes_.path(*event.name); path && nodes_.child(*event.name))
        std::ignore = tree_.stat(*path);
      step.call = event.kind == kWritten  ? Call::kWrite
                  : event.kind == kClosed ? Call::kClose
                                          : Call::kTouch;
  }
  return replayer_.run(step);
}

// A watch stays with a folder only if the folder's node can take the new name, which is within its
// parent. Otherwise the watcher is told of a removal and a new folder, so that it watches again.
Status EventRelay::replay_move(const NodeEvent& event, Replayer::Step step) {
  step.call = Replayer::Call::kRename;
  step.from = {event.from, find_former(event.from, event.is_folder)};
  if (event.is_folder && step.from.node != 0) {
    const bool followed = event.name && event.name->parent == event.from->parent &&
                          filesystem_.follow_renames(step.from.node);
    if (!followed) {
      TRY(replay({PathEvent::Kind::kRemoved, true, event.from, std::nullopt, event.serial}));
      if (!event.name) return {};
      return replay({PathEvent::Kind::kCreated, true, event.name, std::nullopt, event.serial});
    }
    review_watches();
    const Lock lock(mutex_);
    if ((mask_of(step.from.node) & IN_MOVE_SELF) == 0) step.from.node = 0;
  }
  step.place.node = find_removed(event.name, event.is_folder);
  if (step.place.node == step.from.node) step.place.node = 0;
  return replayer_.run(step);
}

// The node that had `name` and has it no longer, for the watches on that node itself; or 0. A file
// counts even with no known watch, as the latest scan may be too old.
NodeId EventRelay::find_former(const std::optional<Name>& name, bool is_folder) {
  if (!name) return 0;
  std::vector<NodeId> nodes = nodes_.present_and_former(*name);
  Lock lock(mutex_);
  const auto is_watched = [this](NodeId node) REQUIRES(mutex_) {
    return mask_of(node) != 0 || watches_.folders.contains(node);
  };
  const auto unwatched = std::ranges::stable_partition(nodes, is_watched);
  if (is_folder) nodes.erase(unwatched.begin(), unwatched.end());
  lock.unlock();
  if (nodes.empty()) return 0;

  const Result<RelPath> path = nodes_.path(*name);
  const Result<Attr> now = path ? tree_.stat(*path) : os_error("folder", ENOENT);
  if (!now && now.code() != ENOENT && now.code() != ENOTDIR) return 0;
  for (const NodeId node : nodes) {
    const auto details = nodes_.details(node);
    if (details && details->type == (is_folder ? S_IFDIR : S_IFREG) &&
        !(now && now->is_same(details->id, details->type)))
      return node;
  }
  return 0;
}

// As find_former(). The kernel never uses a folder again once it has removed it, so a folder counts
// only if it has not merely been renamed.
NodeId EventRelay::find_removed(const std::optional<Name>& name, bool is_folder) {
  const NodeId node = find_former(name, is_folder);
  if (node == 0 || !is_folder) return node;
  const int code = filesystem_.follow_renames(node).code();
  return code == ENOENT || code == ENOTDIR || code == kNameless ? node : 0;
}

void EventRelay::record_outcome(const Status& outcome) {
  if (outcome.code() == ENOENT || outcome.code() == EINTR) return;  // of a node that has just gone
  std::string problem;
  if (outcome.code() == EROFS)
    problem = "the kernel raises no events on a read-only mount; let the program poll instead";
  else if (outcome.code() == EXDEV)
    problem = "the mountpoint no longer leads to this mount; mount it again";
  else if (!outcome)
    problem = outcome.error().message;
  const Lock lock(mutex_);
  if (!problem.empty() && problem != problem_)
    spdlog::warn("programs that watch the mount miss changes: {}", problem);
  problem_ = std::move(problem);
}

}  // namespace hermitfs
