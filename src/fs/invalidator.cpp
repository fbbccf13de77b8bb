#include "fs/invalidator.h"

#include <fuse_lowlevel.h>

namespace hermitfs {
namespace {
// The Tree's own cache may have had them for most of a second already.
constexpr auto kUnwatchedPageLife = 200ms;
// A file that is read without a pause must not hold up notices for good.
constexpr auto kPatienceWithReads = 250ms;

// Unlike dropping the name, this does not show an open file as "(deleted)" in /proc.
int expire_name(fuse_session* session, const NodeTable::Name& name) {
#if FUSE_MINOR_VERSION < 15
  return fuse_lowlevel_notify_expire_entry(session, name.parent, name.name.c_str(),
                                           name.name.size(), FUSE_LL_EXPIRE_ONLY);
#else
  return fuse_lowlevel_notify_expire_entry(session, name.parent, name.name.c_str(),
                                           name.name.size());
#endif
}

}  // namespace

void Invalidator::start(fuse_session* session) {
  session_ = session;
  thread_ = std::thread(&Invalidator::run, this);
}

void Invalidator::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

template <class Edit>
void Invalidator::queue(const Edit& edit) {
  const std::lock_guard lock(mutex_);
  edit(waiting_);
  ++queued_;
  changed_.notify_all();
}

void Invalidator::name_changed(const RelPath& path) {
  ++changes_;
  const auto parent = nodes_.find(path.parent());
  if (!parent) return;
  const NodeTable::Name name{*parent, std::string(path.name())};
  const auto node = nodes_.remove(name);
  if (!node) return;
  queue([&](Notices& notices) {
    notices.names.insert(name);
    notices.subtrees.insert(*node);
  });
}

void Invalidator::attributes_changed(const RelPath& path) {
  ++changes_;
  if (const auto node = nodes_.find(path))
    queue([&](Notices& notices) { notices.attributes.insert(*node); });
}

void Invalidator::file_changed(const FileId& id, bool content) {
  ++changes_;
  for (const NodeId node : nodes_.find(id)) {
    if (content) nodes_.invalidate_pages(node);
    const bool now = content && nodes_.is_open(node);
    queue([&](Notices& notices) {
      notices.attributes.insert(node);
      if (now) notices.pages.insert(node);
    });
  }
}

// Names stay, since dropping one breaks getcwd() below it. With its attributes gone, the kernel
// asks about a node before any use, and looks the name up again if the answer is ESTALE.
void Invalidator::watch_lost(const RelPath& folder) {
  ++changes_;
  if (const auto node = nodes_.find(folder))
    queue([&](Notices& notices) { notices.subtrees.insert(*node); });
}

void Invalidator::drop_attributes_now(NodeId node) {
  ++changes_;
  notify(node, -1);
}

void Invalidator::expire_pages(NodeId node) {
  const std::lock_guard lock(mutex_);
  if (expiring_.empty()) {
    expiry_ = Clock::now() + kUnwatchedPageLife;
    changed_.notify_all();
  }
  expiring_.insert(node);
}

void Invalidator::begin_read(NodeId node) {
  const std::lock_guard lock(mutex_);
  ++reads_[node];
}

void Invalidator::end_read(NodeId node) {
  const std::lock_guard lock(mutex_);
  if (--reads_[node] > 0) return;
  reads_.erase(node);
  read_ended_.notify_all();
}

void Invalidator::write_back() {
  const std::vector<NodeId> mappable = nodes_.mappable_nodes();
  if (mappable.empty()) return;
  queue([&](Notices& notices) { notices.pages.insert(mappable.begin(), mappable.end()); });
  std::unique_lock lock(mutex_);
  await_queue(lock);
}

void Invalidator::catch_up() {
  std::unique_lock lock(mutex_);
  if (!expiring_.empty()) {
    waiting_.pages.merge(std::exchange(expiring_, {}));
    ++queued_;
    changed_.notify_all();
  }
  await_queue(lock);
}

void Invalidator::await_queue(std::unique_lock<std::mutex>& lock) {
  changed_.wait(lock, [this, wanted = queued_] { return stopped_ || delivered_ >= wanted; });
}

void Invalidator::run() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    if (!expiring_.empty() && Clock::now() >= expiry_) {
      waiting_.pages.merge(std::exchange(expiring_, {}));
      ++queued_;
    }
    if (delivered_ == queued_) {
      if (expiring_.empty())
        changed_.wait(lock);
      else
        changed_.wait_until(lock, expiry_);
      continue;
    }
    const uint64_t batch = queued_;
    Notices notices = std::exchange(waiting_, {});
    patience_ends_ = Clock::now() + kPatienceWithReads;
    lock.unlock();
    deliver(std::move(notices));
    lock.lock();
    delivered_ = batch;
    changed_.notify_all();
  }
}

// What the kernel never holds up goes first.
void Invalidator::deliver(Notices notices) {
  std::vector<NodeTable::Name> doubted;
  for (const NodeId top : notices.subtrees) {
    for (const NodeId node : nodes_.end_watches(top)) {
      notices.attributes.insert(node);
      if (!nodes_.is_open(node)) continue;
      notices.pages.insert(node);
      // An open file answers for itself whatever became of its name, so the name must be checked.
      for (NodeTable::Name& name : nodes_.names(node)) doubted.push_back(std::move(name));
    }
  }
  for (const NodeId node : notices.attributes) drop_attributes(node);
  for (const NodeTable::Name& name : doubted)
    if (expire_name(session_, name) == -ENOSYS) notices.names.insert(name);
  for (const auto& [parent, name] : notices.names)
    fuse_lowlevel_notify_inval_entry(session_, parent, name.c_str(), name.size());
  for (const NodeId node : notices.pages) notify(node, 0);
}

void Invalidator::drop_attributes(NodeId node) {
  if (notify(node, -1) != -ENOENT) return;
  // The reply that introduces the node may still be on its way, with the old attributes. A notice
  // about its name waits for that.
  for (const auto& [parent, name] : nodes_.names(node))
    fuse_lowlevel_notify_inval_entry(session_, parent, name.c_str(), name.size());
  notify(node, -1);
}

int Invalidator::notify(NodeId node, off_t offset) {
  std::unique_lock lock(mutex_);
  read_ended_.wait_until(lock, patience_ends_, [&] { return !reads_.contains(node); });
  lock.unlock();
  return fuse_lowlevel_notify_inval_inode(session_, node, offset, 0);
}

}  // namespace hermitfs
