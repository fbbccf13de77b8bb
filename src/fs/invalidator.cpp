#include "fs/invalidator.h"

#include "fs/notice_helper.h"

namespace hermitfs {
namespace {
// The Tree's own cache may have had the data for most of a second already.
constexpr auto kUnwatchedPageLife = 200ms;
// A file that is read without a pause must not hold up notices for good.
constexpr auto kLongestWaitForReads = 250ms;
// Nor must a replay, which may itself be waiting for a program's slow call.
constexpr auto kLongestWaitForReplay = 2s;
}  // namespace

void Invalidator::stop() {
  {
    const Lock lock(mutex_);
    stopped_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Invalidator::queue(Notices notices) {
  const Lock lock(mutex_);
  waiting_.names.merge(notices.names);
  waiting_.doubted.merge(notices.doubted);
  waiting_.misses.merge(notices.misses);
  waiting_.subtrees.merge(notices.subtrees);
  waiting_.attributes.merge(notices.attributes);
  waiting_.pages.merge(notices.pages);
  ++queued_;
  changed_.notify_all();
}

void Invalidator::name_changed(const RelPath& path) {
  entry_changed(path, false);
  const auto parent = nodes_.find(path.parent());
  if (!parent) return;
  const NodeTable::Name name{*parent, std::string(path.name())};
  if (const auto node = nodes_.remove(name)) queue({.names = {name}, .subtrees = {*node}});
}

// After a change of its own the kernel has no miss for the name, and drops its listing by itself.
void Invalidator::entry_changed(const RelPath& path, bool own) {
  if (!own) ++changes_;
  const auto parent = nodes_.find(path.parent());
  if (!parent) return;
  if (folders_.drop_listing(*parent) && !own) queue({.pages = {*parent}});
  const NodeTable::Name name{*parent, std::string(path.name())};
  if (!own && folders_.take_miss(name)) queue({.misses = {name}});
}

void Invalidator::attributes_changed(const RelPath& path) {
  ++changes_;
  if (const auto node = nodes_.find(path)) queue({.attributes = {*node}});
}

void Invalidator::file_changed(const FileId& id, bool content) {
  ++changes_;
  for (const NodeId node : nodes_.find(id)) {
    if (content) nodes_.invalidate_pages(node);
    Notices notices{.attributes = {node}};
    if (content && nodes_.is_open(node)) notices.pages = {node};
    queue(std::move(notices));
  }
}

// Names stay, since dropping one breaks getcwd() below it. With its attributes gone, the kernel
// asks about a node before any use, and looks the name up again if the answer is ESTALE.
void Invalidator::watch_lost(const RelPath& folder) {
  ++changes_;
  if (const auto node = nodes_.find(folder)) invalidate_subtree(*node);
}

void Invalidator::invalidate_subtree(NodeId folder) { queue({.subtrees = {folder}}); }

void Invalidator::drop_attributes_now(NodeId node) {
  ++changes_;
  notify(node, false);
}

void Invalidator::expire_pages(NodeId node) {
  const Lock lock(mutex_);
  if (expiring_.empty()) {
    expiry_ = now_() + kUnwatchedPageLife;
    changed_.notify_all();
  }
  expiring_.insert(node);
}

void Invalidator::begin_read(NodeId node) {
  const Lock lock(mutex_);
  reads_.insert(node);
}

void Invalidator::end_read(NodeId node) {
  const Lock lock(mutex_);
  reads_.erase(reads_.find(node));
  read_ended_.notify_all();
}

void Invalidator::begin_replay() {
  Lock lock(mutex_);
  await_queue(lock);
  while (!stopped_ && delivering_) changed_.wait(lock);
  replay_wait_ends_ = now_() + kLongestWaitForReplay;
}

void Invalidator::end_replay() {
  const Lock lock(mutex_);
  replay_wait_ends_ = {};
  if (delivering_) changed_.notify_all();
}

void Invalidator::await_replay() {
  Lock lock(mutex_);
  while (!stopped_ && now_() < replay_wait_ends_)
    changed_.wait_for(lock, replay_wait_ends_ - now_());
}

void Invalidator::write_back() {
  const std::vector<NodeId> mappable = nodes_.mappable_nodes();
  if (mappable.empty()) return;
  queue({.pages = std::set(mappable.begin(), mappable.end())});
  Lock lock(mutex_);
  await_queue(lock);
}

void Invalidator::catch_up() {
  Lock lock(mutex_);
  queue_expiring();
  await_queue(lock);
}

void Invalidator::queue_expiring() {
  if (expiring_.empty()) return;
  waiting_.pages.merge(std::exchange(expiring_, {}));
  ++queued_;
  changed_.notify_all();
}

void Invalidator::await_queue(Lock& lock) {
  for (const uint64_t wanted = queued_; !stopped_ && delivered_ < wanted;) changed_.wait(lock);
}

void Invalidator::hurry(Clock::duration limit) {
  const Lock lock(mutex_);
  // A notice that is held up for long delays the callers once, and not again for each new one.
  if (delivered_ >= urgent_) urgent_wait_ends_ = now_() + limit;
  urgent_ = queued_;
}

void Invalidator::await_urgent() {
  Lock lock(mutex_);
  for (const uint64_t wanted = urgent_;
       !stopped_ && delivered_ < wanted && now_() < urgent_wait_ends_;)
    changed_.wait_for(lock, urgent_wait_ends_ - now_());
}

void Invalidator::run() {
  NoticeHelper helper;
  for (;; deliver_due()) {
    Lock lock(mutex_);
    if (stopped_) return;
    if (delivered_ != queued_) continue;
    if (expiring_.empty())
      changed_.wait(lock);
    else
      changed_.wait_for(lock, expiry_ - now_());
  }
}

void Invalidator::deliver_due() {
  Lock lock(mutex_);
  if (now_() >= expiry_) queue_expiring();
  if (stopped_ || delivered_ == queued_) return;
  const uint64_t batch = queued_;
  Notices notices = std::exchange(waiting_, {});
  read_wait_ends_ = now_() + kLongestWaitForReads;
  delivering_ = true;
  lock.unlock();
  deliver(std::move(notices));
  lock.lock();
  delivering_ = false;
  delivered_ = batch;
  changed_.notify_all();
}

// Attributes go first, since the kernel never holds those notices up.
void Invalidator::deliver(Notices notices) {
  std::set<NodeTable::Name>& doubted = notices.doubted;
  std::vector<NodeId> folders;
  for (const NodeId top : notices.subtrees) {
    for (const NodeId node : nodes_.end_watches(top, &folders)) {
      notices.attributes.insert(node);
      if (!nodes_.is_open(node)) continue;
      notices.pages.insert(node);
      // An open file answers for itself whatever became of its name, so the name must be checked.
      for (NodeTable::Name& name : nodes_.names(node)) doubted.insert(std::move(name));
    }
  }
  for (const NodeId folder : folders) {
    if (folders_.drop_listing(folder)) notices.pages.insert(folder);
    for (NodeTable::Name& name : folders_.take_misses(folder))
      notices.misses.insert(std::move(name));
  }
  for (const NodeId node : notices.attributes) {
    if (notify(node, false) != -ENOENT) continue;
    // The reply that introduces the node may still be on its way, with the old attributes. A notice
    // about its name waits for that.
    await_replay();
    for (const NodeTable::Name& name : nodes_.names(node)) kernel_.invalidate_entry(name);
    notify(node, false);
  }
  if (!doubted.empty() || !notices.names.empty() || !notices.misses.empty()) await_replay();
  // The kernel may have made that name itself since, and must then keep it.
  for (const NodeTable::Name& name : notices.misses)
    if (kernel_.expire_entry(name) == -ENOSYS && !nodes_.child(name)) notices.names.insert(name);
  for (const NodeTable::Name& name : doubted)
    if (kernel_.expire_entry(name) == -ENOSYS) notices.names.insert(name);
  for (const NodeTable::Name& name : notices.names) kernel_.invalidate_entry(name);
  for (const NodeId node : notices.pages) notify(node, true);
}

int Invalidator::notify(NodeId node, bool pages) {
  Lock lock(mutex_);
  while (reads_.contains(node) && now_() < read_wait_ends_)
    read_ended_.wait_for(lock, read_wait_ends_ - now_());
  lock.unlock();
  return kernel_.invalidate_inode(node, pages);
}

}  // namespace hermitfs
