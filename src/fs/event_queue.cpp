#include "fs/event_queue.h"

#include <utility>

#include "base/maps.h"

namespace hermitfs {
namespace {

// 0 for a change of names.
uint32_t content_bit(const NodeEvent& event) {
  return PathEvent{event.kind}.changes_names() ? 0 : 1U << static_cast<int>(event.kind);
}

NodeId folder_of(const NodeEvent& event) { return (event.name ? event.name : event.from)->parent; }

}  // namespace

bool EventQueue::add(NodeEvent event, bool wanted) {
  const uint32_t bit = content_bit(event);
  if (const Pending* pending = bit != 0 ? find_ptr(by_name_, *event.name) : nullptr;
      pending != nullptr && (pending->kinds & bit) != 0)
    return true;
  const size_t* siblings = find_ptr(by_folder_, folder_of(event));
  const bool has_many = siblings != nullptr && *siblings >= kFewEvents;
  if (size_ >= kMaxEvents - (has_many ? kReservedEvents : 0)) return false;

  ++size_;
  ++by_folder_[folder_of(event)];
  for (const auto* name : {&event.name, &event.from}) {
    if (!*name) continue;
    Pending& pending = by_name_[**name];
    ++pending.events;
    pending.kinds = bit == 0 ? 0 : pending.kinds | bit;
  }
  (wanted ? wanted_ : undecided_).push_back(std::move(event));
  return true;
}

void EventQueue::decide(uint64_t serial, const std::function<bool(const NodeEvent&)>& is_wanted) {
  for (NodeEvent& event : std::exchange(undecided_, {})) {
    if (is_wanted(event)) {
      wanted_.push_back(std::move(event));
    } else if (event.serial > serial) {
      undecided_.push_back(std::move(event));
    } else {
      if (event.name) by_name_.at(*event.name).kinds &= ~content_bit(event);
      finish(event);
    }
  }
}

std::optional<NodeEvent> EventQueue::take() {
  if (wanted_.empty()) return std::nullopt;
  NodeEvent event = std::move(wanted_.front());
  wanted_.pop_front();
  if (event.name) by_name_.at(*event.name).kinds &= ~content_bit(event);
  return event;
}

void EventQueue::finish(const NodeEvent& event) {
  --size_;
  if (--by_folder_.at(folder_of(event)) == 0) by_folder_.erase(folder_of(event));
  for (const auto* name : {&event.name, &event.from})
    if (*name && --by_name_.at(**name).events == 0) by_name_.erase(**name);
}

void EventQueue::supersede(const NodeTable::Name& name, uint64_t serial) {
  if (Pending* pending = find_ptr(by_name_, name)) {
    pending->superseded = serial;
    pending->kinds = 0;
  }
}

bool EventQueue::is_superseded(const std::optional<NodeTable::Name>& name, uint64_t serial) const {
  const Pending* pending = name ? find_ptr(by_name_, *name) : nullptr;
  return pending != nullptr && serial <= pending->superseded;
}

}  // namespace hermitfs
