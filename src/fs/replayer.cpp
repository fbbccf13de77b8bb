#include "fs/replayer.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <random>
#include <utility>

#include "base/codec.h"
#include "base/io.h"
#include "base/maps.h"

namespace hermitfs {
namespace {

// Phantoms are numbered far above the NodeTable's nodes. The odd ones are folders.
constexpr NodeId kFirstPhantom = NodeId{1} << 62;
constexpr NodeId kPhantomFolder = kFirstPhantom + 1;

bool is_phantom(NodeId node) { return node >= kFirstPhantom; }

Filesystem::NodeInfo describe_phantom(NodeId node) {
  Filesystem::NodeInfo info{node};
  info.status.st_ino = node;
  info.status.st_mode = (node % 2 == 1 ? S_IFDIR : S_IFREG) | S_IRWXU;
  info.status.st_nlink = 1;
  info.status.st_uid = ::getuid();
  info.status.st_gid = ::getgid();
  return info;
}

uint64_t random_secret() {
  std::random_device source;
  return (uint64_t{source()} << 32) | source();
}

// After any other error of a lookup, the kernel would drop the name that it has.
Error unscripted() { return {EINTR, "the mount has changed since the event"}; }

}  // namespace

Replayer::Replayer(Filesystem& filesystem, std::string mountpoint)
    : filesystem_(filesystem),
      nodes_(filesystem.nodes()),
      mountpoint_(std::move(mountpoint)),
      token_(random_secret()),
      phantom_folder_{kRootNode, ".hermitfs-" + std::to_string(random_secret())},
      last_phantom_(kFirstPhantom) {}

NodeId Replayer::new_phantom(bool is_folder) { return (last_phantom_ += 2) + (is_folder ? 1 : 0); }

Result<std::vector<ReplayOrder::Hop>> Replayer::route_to_folder(NodeId folder,
                                                                Script& script) const {
  std::vector<ReplayOrder::Hop> hops;
  for (NodeId at = folder; at != kRootNode;) {
    if (hops.size() > RelPath::kMaxLength / 2) return os_error("event", ENAMETOOLONG);
    const bool phantom = at == kPhantomFolder;
    const Result<Name> name = phantom ? Result<Name>(phantom_folder_) : nodes_.last_name(at);
    if (!name) return os_error("event", ENOENT);
    script.answers.emplace(*name, phantom ? Answer{.phantom = at} : Answer{.node = at});
    hops.push_back({name->name, !phantom && nodes_.child(*name) != at});
    at = name->parent;
  }
  std::ranges::reverse(hops);
  return hops;
}

Result<std::vector<ReplayOrder::Hop>> Replayer::route(const Name& name, const Answer& answer,
                                                      Script& script) const {
  std::vector<ReplayOrder::Hop> hops = TRY(route_to_folder(name.parent, script));
  if (!script.answers.emplace(name, answer).second) return unscripted();
  hops.push_back({name.name, !answer.truthful && (answer.node != 0 || answer.phantom != 0)});
  return hops;
}

Status Replayer::run(const Step& step) {
  Script script{
      step.call, step.place.name.value_or(Name{kPhantomFolder, "to"}), {}, step.is_current};
  ReplayOrder order{.call = step.call, .is_folder = step.is_folder};
  Answer answer{step.place.node};
  if (step.call != Call::kMake && step.call != Call::kRename) {
    answer.phantom = new_phantom(step.is_folder);
    answer.truthful = step.call != Call::kRemove && step.place.node == 0;
  }
  order.path = TRY(route(script.name, answer, script));
  if (step.call == Call::kRename) {
    script.from = step.from.name.value_or(Name{kPhantomFolder, "from"});
    order.from = TRY(route(script.from, {step.from.node, new_phantom(step.is_folder)}, script));
  }

  // The kernel drops a folder's name when a lookup of it gives something else. Until the name is
  // looked up again, getcwd fails in there.
  std::vector<NodeId> displaced;
  for (const auto& [name, scripted] : script.answers)
    if (const auto node = nodes_.child(name);
        node && *node != scripted.node && !scripted.truthful && S_ISDIR(nodes_.mode(*node)))
      displaced.push_back(*node);
  Status outcome = perform(std::move(order), std::move(script));
  for (const NodeId folder : displaced) std::ignore = run_on_folder(Call::kLookUp, folder);
  return outcome;
}

Status Replayer::touch(NodeId node) {
  const uint32_t mode = nodes_.mode(node);
  if (S_ISDIR(mode)) return run_on_folder(Call::kTouch, node);
  if (!S_ISREG(mode)) return {};
  TRY(run({.call = Call::kTouch, .place = {.node = node}}));
  return run({.call = Call::kWrite, .place = {.node = node}});
}

Status Replayer::run_on_folder(Call call, NodeId folder) {
  Script script{call};
  ReplayOrder order{.call = call};
  order.path = TRY(route_to_folder(folder, script));
  return perform(std::move(order), std::move(script));
}

Status Replayer::perform(ReplayOrder order, Script script) {
  TRY(start_helper());
  order.mountpoint = mountpoint_;
  order.token = token_;
  const auto set_script = [this](Script next) {
    const Lock lock(mutex_);
    script_ = std::move(next);
  };
  filesystem_.invalidator().begin_replay();
  set_script(std::move(script));
  Status outcome = send_order(order);
  set_script({});
  filesystem_.invalidator().end_replay();
  return outcome;
}

Status Replayer::start_helper() {
  if (socket_) return {};
  if (helper_ && !helper_->wait(1s)) return Error{EBUSY, "the last helper process has yet to end"};
  helper_pid_ = 0;
  helper_.reset();
  std::array<int, 2> ends{};
  TRY(check_call(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socket"));
  UniqueFd ours(ends[0]);
  const UniqueFd theirs(ends[1]);
  const Program program{.argv = {"/proc/self/exe", std::string(kReplayHelperFlag)}, .folder = "/"};
  helper_.emplace(TRY(Process::start(program, {theirs.get(), -1, -1})));
  helper_pid_ = helper_->pid();
  socket_ = std::move(ours);
  return {};
}

Status Replayer::send_order(const ReplayOrder& order) {
  const std::string packet = encode(order);
  bool alive = ::send(socket_.get(), packet.data(), packet.size(), MSG_NOSIGNAL) >= 0;
  while (alive && !poll_fd(socket_.get(), POLLIN, 100)) alive = !InterruptScope::interrupted();
  int code = 0;
  if (alive && ::recv(socket_.get(), &code, sizeof code, 0) == sizeof code)
    return code == 0 ? Status() : os_error("replaying an event", code);
  helper_->signal(SIGKILL);
  socket_ = {};
  return Error{EPIPE, "the helper process has ended"};
}

Result<Replayer::NodeInfo> Replayer::look_up(const Name& name) {
  Lock lock(mutex_);
  const Answer* scripted = find_ptr(script_.answers, name);
  if (scripted == nullptr) return unscripted();
  const Answer answer = *scripted;
  const bool may_be_absent = name == script_.name;
  lock.unlock();

  if (answer.truthful && nodes_.child(name)) {
    Result<NodeInfo> info = filesystem_.look_up(name);
    return info || info.code() == ENOENT ? info : unscripted();
  }
  Result<NodeInfo> info = recall(answer.node, name);
  if (!info && answer.phantom != 0) info = describe_phantom(answer.phantom);
  if (!info && !may_be_absent) return unscripted();
  lock.lock();
  if (Answer* still = find_ptr(script_.answers, name)) still->given = info ? info->node : 0;
  return info;
}

Result<Replayer::NodeInfo> Replayer::recall(NodeId node, const Name& name) {
  Result<NodeInfo> info = node == 0 ? unscripted() : stat(node, false);
  if (!info || !nodes_.recall(node, name.parent)) return os_error("lookup", ENOENT);
  info->name_seconds = info->attribute_seconds = 0;
  // The name counts as a link, so that its removal leaves the file those that it really has.
  if (S_ISREG(info->status.st_mode)) ++info->status.st_nlink;
  return info;
}

// A file gets its true attributes while it has any, since the kernel cuts its cached pages to the
// size. Passing through a folder needs only its permissions, and must not wait for the sandbox.
Result<Replayer::NodeInfo> Replayer::stat(NodeId node, bool sets_times) {
  if (is_phantom(node)) return describe_phantom(node);
  const bool is_folder = S_ISDIR(nodes_.mode(node));
  if (is_folder && !sets_times && node != kRootNode) return filesystem_.as_last_seen(node);
  Result<NodeInfo> info = filesystem_.stat(node, nullptr);
  if (info || (!is_folder && info.code() != ESTALE)) return info;
  return filesystem_.as_last_seen(node);
}

// A name that was not looked up under the kernel's lock came from its cache, and is a real file's.
Result<std::pair<NodeId, NodeId>> Replayer::accept(Call call, const Name& name, const Name& from) {
  Lock lock(mutex_);
  if (script_.call != call || script_.name != name || script_.from != from) return unscripted();
  const std::optional<NodeId> found = script_.answers.at(name).given;
  const std::optional<NodeId> source =
      call == Call::kRename ? script_.answers.at(from).given : found;
  const std::function<bool()> is_current = script_.is_current;
  lock.unlock();
  if (!found || !source) return unscripted();
  if (is_current && !is_current()) return os_error("event", ECANCELED);
  return std::pair(*found, *source);
}

Result<Replayer::NodeInfo> Replayer::make(const Name& name, uint32_t mode) {
  TRY(accept(Call::kMake, name));
  // It is new to the kernel, as it must be, because a lookup never gives one from the upper half.
  static std::atomic<NodeId> made = kFirstPhantom + kFirstPhantom / 2;
  return describe_phantom((made += 2) + (S_ISDIR(mode) ? 1 : 0));
}

Status Replayer::remove(const Name& name) {
  const auto found = TRY(accept(Call::kRemove, name));
  nodes_.retire(found.first, name, true);
  return {};
}

Status Replayer::rename(const Name& from, const Name& to) {
  const auto found = TRY(accept(Call::kRename, to, from));
  const auto [replaced, moved] = found;
  // The symlink rule relies on the kernel's having each folder at the depth that we know of.
  if (S_ISDIR(nodes_.mode(moved)) && from.parent != to.parent) return unscripted();
  nodes_.retire(replaced, to, true);
  nodes_.retire(moved, from, false);
  return {};
}

uint64_t Replayer::token() {
  const Lock lock(mutex_);
  for (auto& [name, answer] : script_.answers) answer.given.reset();
  return token_;
}

}  // namespace hermitfs
