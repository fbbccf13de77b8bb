#include "agent/agent.h"

#include <cstdlib>

#include "base/digest.h"
#include "base/text.h"

namespace hermitfs {
namespace {

std::string sandbox_home() {
  const char* home = std::getenv("HOME");
  return home != nullptr && *home == '/' ? home : "/";
}

}  // namespace

Agent::Agent(int input, int output, std::string state_folder)
    : inherited_umask_(::umask(0)),
      state_folder_(std::move(state_folder)),
      server_(loop_, input, output) {
  server_.handle<msg::Hello>([this](const msg::Hello& hello) { return on_hello(hello); });
  server_.handle<msg::Pin>([this](msg::Pin request) { return pin(request.create); });
  server_.handle_later<msg::Barrier>([this](msg::Barrier, const Server::Respond<Done>& respond) {
    finish_requests([this, respond] { report_changes([respond] { respond(Done{}); }); });
  });
}

// Services are destroyed first and in reverse order, since their threads use the other members.
Agent::~Agent() {
  while (!services_.empty()) services_.pop_back();
}

Result<msg::Welcome> Agent::on_hello(const msg::Hello& hello) {
  TRY(server_.begin(hello, state_folder_));
  for (const auto& service : services_) service->greeted(hello);
  msg::Welcome welcome{.home = sandbox_home(), .clock_ns = wall_clock_ns()};
  if (auto boot_id = read_boot_id()) welcome.boot_id = std::move(*boot_id);
  root_path_ = hello.root.starts_with('/') ? hello.root : welcome.home + '/' + hello.root;
  while (root_path_.size() > 1 && root_path_.ends_with('/')) root_path_.pop_back();
  if (auto root = pin(false))
    welcome.root = std::move(*root);
  else if (root.code() != ENOENT)
    return root.error();
  return welcome;
}

Result<RootInfo> Agent::pin(bool create) {
  if (create) TRY(server_.fenced([this] { return make_folders(root_path_); }));
  if (!tree_ || !tree_->check_root()) {
    tree_ = TRY(PinnedTree::pin(root_path_));
    for (const auto& service : services_) service->root_changed();
  }
  return RootInfo{tree_->root_path(), TRY(tree_->stat({})), TRY(tree_->space())};
}

std::string Agent::digest_cache_path() const {
  return state_folder_ + "/digests-" + Digest::of(root_path_).hex();
}

Result<std::shared_ptr<PinnedTree>> Agent::tree() const {
  if (!tree_) return os_error(printable(root_path_), ENOENT);
  return tree_;
}

void Agent::finish_requests(std::function<void()> done) {
  for_all_services(&Service::finish_requests, std::move(done));
}

void Agent::report_changes(std::function<void()> done) {
  for_all_services(&Service::report_changes, std::move(done));
}

void Agent::for_all_services(BarrierPhase phase, std::function<void()> done) {
  const auto left = std::make_shared<std::atomic<size_t>>(services_.size() + 1);
  const std::function<void()> one_done = [this, left, done = std::move(done)] {
    if (--*left == 0) loop_.post(done);
  };
  for (const auto& service : services_) (*service.*phase)(one_done);
  one_done();
}

}  // namespace hermitfs
