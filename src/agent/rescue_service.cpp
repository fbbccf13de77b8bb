#include <algorithm>
#include <deque>

#include "agent/services.h"
#include "base/mutex.h"
#include "base/worker.h"
#include "policy/default_rules.h"
#include "sync/diff.h"
#include "wire/seed_messages.h"

namespace hermitfs {
namespace {

// Whether a package manager or a build can make the folder again. Of a Python environment that goes
// only for its own subfolders, since some people keep their code beside those.
bool is_reinstallable(PinnedTree& tree, const RelPath& folder) {
  const auto has = [&](const RelPath& parent, std::string_view name) {
    const Result<RelPath> path = parent.child(name);
    return path && tree.stat(*path);
  };
  const std::string_view name = folder.name();
  if (name == kNodeModules) return true;
  if (has(folder, kPythonMarker)) return false;
  const bool is_pythons =
      name == "bin" || name == "include" || name == "lib" || name == "lib64" || name == "share";
  return has(folder, kCacheMarker) ||
         (is_pythons && !folder.parent().is_root() && has(folder.parent(), kPythonMarker));
}

// The diff runs on the worker, and each of its batches waits for a request to answer.
class Rescue final : public sync::Sink {
 public:
  using Deltas = std::vector<sync::Delta>;
  using Respond = Server::Respond<Deltas>;

  Rescue(uint64_t number, std::shared_ptr<PinnedTree> tree) : id(number), tree_(std::move(tree)) {}

  void run() {
    const InterruptScope scope([this] { return cancelled_.load(); });
    const sync::Manifest listed = std::exchange(base, {});
    const auto is_saved = [&](const RelPath& path, const Attr& attr) {
      if (without_repository && path.str() == ".git") return false;
      return !attr.is_folder() || !is_reinstallable(*tree_, path) ||
             std::ranges::binary_search(listed, path, {}, &sync::ManifestEntry::path);
    };
    const Status sent = sync::send_diff(*tree_, listed, *this, is_saved);
    const Lock lock(mutex_);
    ending_ = sent ? Result<Deltas>(Deltas()) : sent.error();
    for (const Respond& respond : std::exchange(requests_, {})) respond(*ending_);
  }

  void ask(const Respond& respond) {
    const Lock lock(mutex_);
    if (ending_) return respond(*ending_);
    requests_.push_back(respond);
    asked_.notify_all();
  }

  void cancel() { cancelled_ = true; }

  Status apply(Deltas deltas) override {
    Lock lock(mutex_);
    TRY(wait_until(asked_, lock, [this]() REQUIRES(mutex_) { return !requests_.empty(); }));
    const Respond respond = std::move(requests_.front());
    requests_.pop_front();
    lock.unlock();
    respond(std::move(deltas));
    return {};
  }

  const uint64_t id;
  // Used only on the loop's thread, until that starts run().
  sync::Manifest base;
  bool without_repository = false;
  bool started = false;

 private:
  const std::shared_ptr<PinnedTree> tree_;
  std::atomic<bool> cancelled_ = false;
  Mutex mutex_;
  std::condition_variable asked_;
  std::deque<Respond> requests_ GUARDED_BY(mutex_);
  // Once the diff has ended: the answer to every further request.
  std::optional<Result<Deltas>> ending_ GUARDED_BY(mutex_);
};

class RescueService final : public Service {
 public:
  explicit RescueService(Agent& agent) {
    Server& server = agent.server();
    server.handle<msg::BeginRescue>([this, &agent](const msg::BeginRescue& request) -> Status {
      if (rescue_) rescue_->cancel();
      rescue_ = std::make_shared<Rescue>(request.rescue, TRY(agent.tree()));
      rescue_->without_repository = request.without_repository;
      return {};
    });
    server.handle<msg::ExtendManifest>([this](msg::ExtendManifest request) -> Status {
      Rescue* const rescue = TRY(find(request.rescue));
      if (!rescue->started) std::ranges::move(request.entries, std::back_inserter(rescue->base));
      return {};
    });
    server.handle_later<msg::ReadRescue>([this](auto request, auto respond) {
      if (const auto found = find(request.rescue); !found) return respond(found.error());
      rescue_->ask(respond);
      if (!std::exchange(rescue_->started, true))
        worker_.post([rescue = rescue_] { rescue->run(); });
    });
  }

  ~RescueService() override {
    if (rescue_) rescue_->cancel();
  }

 private:
  Result<Rescue*> find(uint64_t id) const {
    if (rescue_ && rescue_->id == id) return rescue_.get();
    return Error{ECANCELED, "another rescue has begun"};
  }

  std::shared_ptr<Rescue> rescue_;
  Worker worker_;
};

}  // namespace

std::unique_ptr<Service> make_rescue_service(Agent& agent) {
  return std::make_unique<RescueService>(agent);
}

}  // namespace hermitfs
