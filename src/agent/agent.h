#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tree/pinned_tree.h"
#include "wire/event_loop.h"
#include "wire/server.h"

namespace hermitfs {

// One part of the agent. Its constructor takes the Agent and registers its handlers. All of these
// run on the loop's thread.
class Service {
 public:
  virtual ~Service() = default;

  // The host's first request has come, and the earlier agents are fenced.
  virtual void greeted(const msg::Hello& /*hello*/) {}
  // The root was pinned, or pinned anew.
  virtual void root_changed() {}
  // Calls `done`, now or later and from any thread, once all requests so far have taken effect.
  virtual void finish_requests(const std::function<void()>& done) { done(); }
  // Calls `done` likewise, once every change so far has been reported to the host.
  virtual void report_changes(const std::function<void()>& done) { done(); }
};

// The program in the sandbox: the pinned root, and the services that work on it.
class Agent {
 public:
  Agent(int input, int output, std::string state_folder);
  ~Agent();

  void add(std::unique_ptr<Service> (*make)(Agent&)) { services_.push_back(make(*this)); }
  void run() { server_.run(); }

  EventLoop& loop() { return loop_; }
  Server& server() { return server_; }
  // The umask that the agent was started with. Its own is 0, since the host sends exact modes.
  mode_t inherited_umask() const { return inherited_umask_; }
  // Private to this user, and outside the workspace.
  const std::string& state_folder() const { return state_folder_; }
  // Of the root's sync::DigestCache.
  std::string digest_cache_path() const;
  // Absolute; the folder need not exist yet.
  const std::string& root_path() const { return root_path_; }
  // From the loop's thread. ENOENT until the root exists and is pinned.
  Result<std::shared_ptr<PinnedTree>> tree() const;

  // The two halves of a barrier, over all services. `done` runs on the loop's thread.
  void finish_requests(std::function<void()> done);
  void report_changes(std::function<void()> done);

 private:
  using BarrierPhase = void (Service::*)(const std::function<void()>&);
  void for_all_services(BarrierPhase phase, std::function<void()> done);
  Result<msg::Welcome> on_hello(const msg::Hello& hello);
  Result<RootInfo> pin(bool create);

  mode_t inherited_umask_;
  std::string state_folder_;
  std::string root_path_;
  EventLoop loop_;
  Server server_;
  std::shared_ptr<PinnedTree> tree_;
  std::vector<std::unique_ptr<Service>> services_;
};

}  // namespace hermitfs
