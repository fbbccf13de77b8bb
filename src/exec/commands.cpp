#include "exec/commands.h"

#include <algorithm>

#include "base/crypto.h"
#include "base/interrupt.h"

namespace hermitfs {
namespace {

// Room for the rest of the message, and for the paths that the agent adds.
constexpr size_t kMaxCommandSize = kMaxMessageSize - 4 * RelPath::kMaxLength;
constexpr auto kTendingPeriod = 100ms;

}  // namespace

template <class Event>
void Commands::subscribe() {
  link_.on<Event>([this](Event event) -> Status {
    Lock lock(mutex_);
    const auto found = commands_.find(event.id);
    if (found == commands_.end()) return Error{EPROTO, "word of a command that is not running"};
    const std::shared_ptr<RemoteCommand> command = found->second;
    lock.unlock();
    Status received = command->receive(std::move(event));
    if (!received) command->fail(received.error().within("the sandbox's agent was refused"));
    return received;
  });
}

Commands::Commands(Link& link) : link_(link) {
  subscribe<msg::CommandProgress>();
  subscribe<msg::CommandOutput>();
  subscribe<msg::CommandEnded>();
  link.on_connected([this] {
    for (const auto& command : all()) command->resume();
  });
  link.on_disconnected([this] {
    const auto commands = all();
    for (const auto& command : commands) command->note_disconnected();
    if (!commands.empty()) tend_soon();
  });
}

Result<std::shared_ptr<RemoteCommand>> Commands::add(CommandPlan plan) {
  if (plan.spec && encode(*plan.spec).size() > kMaxCommandSize)
    return Error{E2BIG, "the command and its environment are over 2 MiB"};
  const bool exists = !plan.spec && plan.adopted_pid == 0;
  // Other mounts may follow the same job, so a counter will not do.
  const uint64_t id = random_number() | 1;
  const auto forget = [this, id] {
    const Lock lock(mutex_);
    commands_.erase(id);
  };
  const auto command = std::make_shared<RemoteCommand>(
      link_, id, std::move(plan), RemoteCommand::Owner{forget, [this] { tend_soon(); }});
  {
    const Lock lock(mutex_);
    if (shutdown_error_) return *shutdown_error_;
    commands_.emplace(id, command);
  }
  if (!exists) return command;
  command->resume();
  if (link_.connection() == 0) tend_soon();
  return command;
}

std::vector<std::shared_ptr<RemoteCommand>> Commands::all() const {
  const Lock lock(mutex_);
  std::vector<std::shared_ptr<RemoteCommand>> commands;
  commands.reserve(commands_.size());
  for (const auto& [id, command] : commands_) commands.push_back(command);
  return commands;
}

void Commands::tend_soon() {
  const Lock lock(mutex_);
  tending_due_ = true;
  tending_asked_.notify_all();
  if (!tender_.joinable())
    tender_ = std::jthread([this](const std::stop_token& stop) { tend_until(stop); });
}

void Commands::tend_until(const std::stop_token& stop) {
  const InterruptScope scope([&] { return stop.stop_requested(); });
  const std::stop_callback wake(stop, [this] {
    const Lock lock(mutex_);
    tending_asked_.notify_all();
  });
  for (bool again = false; !stop.stop_requested();) {
    Lock lock(mutex_);
    const auto asked = [&]() REQUIRES(mutex_) { return tending_due_ || stop.stop_requested(); };
    if (again)
      tending_asked_.wait_for(lock, kTendingPeriod, asked);
    else
      tending_asked_.wait(lock, asked);
    tending_due_ = again = false;
    lock.unlock();
    for (const auto& command : all()) again |= command->tend();
  }
}

void Commands::shut_down(const Error& why) {
  {
    const Lock lock(mutex_);
    shutdown_error_ = why;
  }
  const auto deadline = Clock::now() + kTimeToCleanUp + kOutputGrace;
  const InterruptScope scope([&] { return Clock::now() > deadline; });
  for (const auto& command : all()) command->shut_down(why);
  while (running() > 0 && link_.connection() != 0 && !InterruptScope::interrupted())
    std::this_thread::sleep_for(5ms);
}

size_t Commands::running() const {
  return std::ranges::count_if(all(), [](const auto& command) { return command->is_running(); });
}

}  // namespace hermitfs
