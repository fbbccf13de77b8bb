#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>

#include "fs/node_table.h"
#include "tree/events.h"

namespace hermitfs {

// A PathEvent in the kernel's terms. A move has kMovedIn, and lacks the name at an end that the
// kernel does not know.
struct NodeEvent {
  PathEvent::Kind kind = PathEvent::Kind::kCreated;
  bool is_folder = false;
  std::optional<NodeTable::Name> name;
  std::optional<NodeTable::Name> from;
  uint64_t serial = 0;  // counts up
};

// The events that await their replay, in order and bounded. Not thread-safe.
class EventQueue {
 public:
  static constexpr size_t kMaxEvents = 8192;
  // The last places go only to folders that have few, so that a flood costs no other folder its
  // own.
  static constexpr size_t kReservedEvents = 2048;
  static constexpr size_t kFewEvents = 16;

  // One that is not known to be `wanted` waits for decide(). False if there is no room.
  bool add(NodeEvent event, bool wanted);
  // After a look at the watches, which began after the event numbered `serial`. Those up to it that
  // nobody wants are dropped.
  void decide(uint64_t serial, const std::function<bool(const NodeEvent&)>& is_wanted);
  // The next wanted event. It counts as queued until finish().
  std::optional<NodeEvent> take();
  void finish(const NodeEvent& event);
  bool empty() const { return size_ == 0; }

  // The mount has changed this name itself, after the event numbered `serial`. To report the
  // earlier ones after that would leave a watcher with the wrong idea.
  void supersede(const NodeTable::Name& name, uint64_t serial);
  bool is_superseded(const std::optional<NodeTable::Name>& name, uint64_t serial) const;

 private:
  struct Pending {
    size_t events = 0;
    uint32_t kinds = 0;  // a bit for each change of content that waits, since the name last changed
    uint64_t superseded = 0;
  };

  std::deque<NodeEvent> wanted_;
  std::deque<NodeEvent> undecided_;
  std::map<NodeTable::Name, Pending> by_name_;
  std::map<NodeId, size_t> by_folder_;
  size_t size_ = 0;
};

}  // namespace hermitfs
