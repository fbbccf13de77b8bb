#include "overlay/overlay_events.h"

#include <atomic>

#include "base/worker.h"
#include "tree/temp_name.h"

namespace hermitfs::overlay {
namespace {

// Past this many that wait, the sandbox's events are dropped, and the watchers are told so.
constexpr size_t kMaxWaitingEvents = 65536;

class OverlayEvents final : public EventSource, private EventSink {
 public:
  OverlayEvents(Sides& sides, EventSource& hosts) : sides_(sides), hosts_(hosts) {}

  void report_to(EventSink* sink) override {
    hosts_.report_to(sink);
    {
      const Lock lock(mutex_);
      sink_ = sink;
    }
    sandboxs().report_to(sink != nullptr ? static_cast<EventSink*>(this) : nullptr);
  }

  void listen(const RelPath& folder) override {
    const bool crosses = folder.is_root() || sides_.latest_router().crosses_as_folder(folder);
    (crosses ? hosts_ : sandboxs()).listen(folder);
  }

  bool keep(const std::set<RelPath>& folders) override {
    const auto router = sides_.router(Router::Purpose::kRead);
    std::set<RelPath> crossing = folders;
    std::erase_if(crossing,
                  [&](const RelPath& at) { return !router || !router->crosses_as_folder(at); });
    const bool again = hosts_.keep(crossing);
    return sandboxs().keep(folders) || again;
  }

  std::shared_ptr<void> own_change(std::vector<RelPath> paths, OwnCall call) override {
    return hosts_.own_change(std::move(paths), call);
  }

 private:
  EventSource& sandboxs() { return *sides_.remote().events(); }

  // The rules read the disk, for which the link's thread must not wait.
  void happened(const std::vector<PathEvent>& events) override {
    if (events.empty()) return;
    if (waiting_ > kMaxWaitingEvents) {
      overflowed_ = true;
      return;
    }
    waiting_ += events.size();
    worker_.post([this, events] {
      std::vector<PathEvent> shown = sandboxs_own(events);
      waiting_ -= events.size();
      if (overflowed_.exchange(false)) shown.push_back({PathEvent::Kind::kMissed, {}, true});
      const Lock lock(mutex_);
      if (sink_ != nullptr && !shown.empty()) sink_->happened(shown);
    });
  }

  void review_watches() override {
    const Lock lock(mutex_);
    if (sink_ != nullptr) sink_->review_watches();
  }

  // Of a rename between the sides, this leaves the sandbox's half.
  std::vector<PathEvent> sandboxs_own(const std::vector<PathEvent>& events) {
    std::vector<PathEvent> shown;
    const auto router = sides_.router(Router::Purpose::kRead);
    if (!router) return shown;
    for (PathEvent event : events) {
      const auto is_shown = [&](const RelPath& path) {
        return !is_temp_name(path.name()) &&
               router->is_sandboxs(path, event.is_folder ? S_IFDIR : S_IFREG);
      };
      if (event.from && !is_shown(*event.from)) event.from.reset();
      if (is_shown(event.path))
        shown.push_back(std::move(event));
      else if (event.from)
        shown.push_back({PathEvent::Kind::kMovedOut, *event.from, event.is_folder});
    }
    return shown;
  }

  Sides& sides_;
  EventSource& hosts_;
  Mutex mutex_;
  EventSink* sink_ GUARDED_BY(mutex_) = nullptr;
  std::atomic<size_t> waiting_ = 0;
  std::atomic<bool> overflowed_ = false;
  Worker worker_;
};

}  // namespace

std::unique_ptr<EventSource> make_overlay_events(Sides& sides, EventSource& hosts) {
  return std::make_unique<OverlayEvents>(sides, hosts);
}

}  // namespace hermitfs::overlay
