#include "exec/commands.h"

#include <algorithm>

#include "base/interrupt.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// Room for the rest of the message.
constexpr size_t kMaxCommandSize = kMaxMessageSize - 1024;
constexpr size_t kMaxProblemLength = 1024;

Error command_connection_lost() {
  return {ECONNRESET,
          "the connection to the sandbox was lost, which ends the command; it is not run again"};
}

}  // namespace

RemoteCommand::RemoteCommand(Link& link, uint64_t id, uint64_t connection, size_t output_credit)
    : link_(link),
      id_(id),
      connection_(connection),
      output_credit_(output_credit),
      output_window_(output_credit) {}

template <class Request>
void RemoteCommand::send(Request request, Permit credit, std::function<void()> on_reply) {
  request.id = id_;
  const auto done = [on_reply = std::move(on_reply)](const Status& reply) {
    if (reply && on_reply) on_reply();
  };
  (void)link_.send(request, done, {.credit = std::move(credit), .connection = connection_});
}

Result<RemoteCommand::Event> RemoteCommand::next() {
  const size_t window = link_.window();
  Lock lock(mutex_);
  TRY(wait_until(changed_, lock, [this]() REQUIRES(mutex_) {
    return !events_.empty() || input_taken_ || failure_;
  }));
  if (std::exchange(input_taken_, false)) {
    const size_t credit = window - std::min(window, input_window_);
    input_window_ += credit;
    return InputCredit{credit};
  }
  if (events_.empty()) return *failure_;
  Event event = std::move(events_.front());
  events_.pop_front();
  lock.unlock();
  if (const auto* output = std::get_if<msg::CommandOutput>(&event))
    renew_output_credit(output->data.size() + kOutputPieceCost);
  return event;
}

// Credit is granted in large steps, so that a command with little output needs no grant at all.
void RemoteCommand::renew_output_credit(size_t spent) {
  const size_t window = link_.window();
  Lock lock(mutex_);
  output_window_ -= spent;
  if (ended_ || output_window_ > window - window / 4) return;
  const size_t credit = window - output_window_;
  output_window_ += credit;
  output_credit_ += credit;
  lock.unlock();
  // Reserving a share lets the window measure the output, so that it grows to fit the link.
  send(msg::GrantOutput{.credit = credit}, link_.try_reserve(credit));
}

Status RemoteCommand::send_input(std::string data) {
  Permit room = data.empty() ? nullptr : TRY(link_.reserve(data.size()));
  {
    const Lock lock(mutex_);
    if (input_unconfirmed_ + data.size() > input_window_)
      return Error{EPROTO, "more input than the command has asked for"};
    input_unconfirmed_ += data.size();
  }
  send(msg::CommandInput{.data = std::move(data)}, std::move(room));
  return {};
}

void RemoteCommand::close_output(OutputStream stream) { send(msg::CloseOutput{.stream = stream}); }

void RemoteCommand::signal(int number) {
  send(msg::SignalCommand{.number = number}, nullptr,
       [self = shared_from_this()] { self->add_receipt(SignalDelivered{}); });
}

void RemoteCommand::resize(TerminalSize size) { send(msg::ResizeTerminal{.size = size}); }

void RemoteCommand::abandon() {
  {
    const Lock lock(mutex_);
    if (ended_) return;
  }
  send(msg::AbandonCommand{});
}

void RemoteCommand::release() { send(msg::ReleaseCommand{}); }

Status RemoteCommand::receive(msg::CommandOutput output) {
  const Lock lock(mutex_);
  const size_t cost = output.data.size() + kOutputPieceCost;
  if (cost > output_credit_) return Error{EPROTO, "a command's output went past its credit"};
  if (output.stream > OutputStream::kStderr) return Error{EPROTO, "output on an unknown stream"};
  output_credit_ -= cost;
  if (!failure_) events_.emplace_back(std::move(output));
  changed_.notify_all();
  return {};
}

Status RemoteCommand::receive(msg::InputTaken taken) {
  const Lock lock(mutex_);
  if (taken.bytes == 0 || taken.bytes > input_unconfirmed_)
    return Error{EPROTO, "a command took input that was never sent"};
  input_unconfirmed_ -= taken.bytes;
  input_window_ -= taken.bytes;
  input_taken_ = true;
  changed_.notify_all();
  return {};
}

Status RemoteCommand::receive(msg::CommandEnded ended) {
  const Lock lock(mutex_);
  ended_ = true;
  ended.problem = printable(std::string_view(ended.problem).substr(0, kMaxProblemLength));
  if (!failure_) events_.emplace_back(std::move(ended));
  changed_.notify_all();
  return {};
}

void RemoteCommand::add_receipt(Event receipt) {
  const Lock lock(mutex_);
  if (!ended_) events_.push_back(std::move(receipt));
  changed_.notify_all();
}

void RemoteCommand::fail(Error error) {
  const Lock lock(mutex_);
  if (!failure_) failure_ = std::move(error);
  changed_.notify_all();
}

template <class Event>
void Commands::subscribe() {
  link_.on<Event>([this](Event event) -> Status {
    Lock lock(mutex_);
    const auto found = commands_.find(event.id);
    if (found == commands_.end()) return Error{EPROTO, "word of a command that is not running"};
    const std::shared_ptr<RemoteCommand> command = found->second;
    if (std::is_same_v<Event, msg::CommandEnded>) commands_.erase(found);
    lock.unlock();
    return command->receive(std::move(event));
  });
}

Commands::Commands(Link& link) : link_(link) {
  subscribe<msg::CommandOutput>();
  subscribe<msg::InputTaken>();
  subscribe<msg::CommandEnded>();
  link.on_disconnected([this] { fail_all(); });
}

template <class Request>
Result<std::shared_ptr<RemoteCommand>> Commands::launch(Request request, uint64_t connection,
                                                        size_t output_credit) {
  Lock lock(mutex_);
  if (shutdown_error_) return *shutdown_error_;
  request.id = ++last_id_;
  const auto command =
      std::make_shared<RemoteCommand>(link_, request.id, connection, output_credit);
  commands_.emplace(request.id, command);
  lock.unlock();

  auto done = [command, wait = link_.count_wait()](const Status& reply) {
    if (!reply)
      command->fail(reply.code() == ECONNRESET ? command_connection_lost() : reply.error());
    else if (std::is_same_v<Request, msg::AdoptCommand>)
      command->add_receipt(RemoteCommand::Adopted{});
  };
  const Status sent = link_.send(request, std::move(done), {.connection = connection});
  if (sent) return command;
  lock.lock();
  commands_.erase(request.id);
  return sent.error();
}

Result<std::shared_ptr<RemoteCommand>> Commands::start(CommandSpec spec, uint64_t connection) {
  if (encode(spec).size() > kMaxCommandSize)
    return Error{E2BIG, "the command and its environment are over 2 MiB"};
  const size_t credit = link_.window();
  return launch(msg::StartCommand{.spec = std::move(spec), .output_credit = credit}, connection,
                credit);
}

Result<std::shared_ptr<RemoteCommand>> Commands::adopt(int pid, uint64_t connection) {
  return launch(msg::AdoptCommand{.pid = pid}, connection, 0);
}

// A later connection is made only after this has run, so all commands belong to the lost one.
void Commands::fail_all() {
  const Lock lock(mutex_);
  for (const auto& [id, command] : commands_) command->fail(command_connection_lost());
  commands_.clear();
}

void Commands::shut_down(const Error& why) {
  Lock lock(mutex_);
  shutdown_error_ = why;
  const auto commands = commands_;
  lock.unlock();
  for (const auto& [id, command] : commands) {
    command->fail(why);
    command->abandon();
  }
}

size_t Commands::running() const {
  const Lock lock(mutex_);
  return commands_.size();
}

}  // namespace hermitfs
