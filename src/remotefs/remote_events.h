#pragma once

#include <optional>
#include <vector>

#include "remotefs/remote_state.h"
#include "tree/events.h"

namespace hermitfs {

// The sandbox's events. The agent sends them for each folder that it watches, and the CacheUpdater
// passes them on. This sees to it that the right folders are watched. Where they cannot be, or were
// not for a while, it has them listed again, and the differences become events.
class RemoteEvents final : public EventSource {
 public:
  explicit RemoteEvents(RemoteState& state) : state_(state) {}

  void report_to(EventSink* sink) override;
  void listen(const RelPath& folder) override;
  bool keep(const std::set<RelPath>& folders) override;

  // Has the agent stop watching the folders that no program has used for `idle`, or is watching.
  void give_back_watches(Clock::duration idle);

 private:
  void add_next_siblings(const RelPath& folder) REQUIRES(state_.mutex);
  void send_unwatch() REQUIRES(state_.mutex);
  void send_watches() REQUIRES(state_.mutex);
  void ask_for_review() REQUIRES(state_.mutex);

  RemoteState& state_;
  std::vector<RelPath> unsent_ GUARDED_BY(state_.mutex);
  size_t unanswered_ GUARDED_BY(state_.mutex) = 0;
  uint64_t known_losses_ GUARDED_BY(state_.mutex) = 0;
  bool was_refused_ GUARDED_BY(state_.mutex) = false;    // a watch, since the last keep()
  bool lacks_watches_ GUARDED_BY(state_.mutex) = false;  // the latest was refused
  std::set<RelPath> kept_ GUARDED_BY(state_.mutex);      // by the last keep()
  // While watches are to be given back: of the folders that were last used before this.
  std::optional<Clock::time_point> idle_since_ GUARDED_BY(state_.mutex);
  bool is_review_early_ GUARDED_BY(state_.mutex) = false;
};

}  // namespace hermitfs
