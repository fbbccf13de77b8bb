#include "exec/remote_command.h"

#include <algorithm>

#include "base/interrupt.h"
#include "base/text.h"

namespace hermitfs {
namespace {

using ControlAction = msg::ControlCommand::Action;

constexpr size_t kMaxProblemLength = 1024;
// A reconnect that is quicker than this is not worth a word.
constexpr auto kNoticeableOutage = 500ms;

void ignore_reply(const Status& /*reply*/) {}

}  // namespace

RemoteCommand::RemoteCommand(Link& link, uint64_t id, CommandPlan plan, Owner owner)
    : link_(link),
      id_(id),
      plan_(std::move(plan)),
      owner_(std::move(owner)),
      phase_(plan_.spec || plan_.adopted_pid != 0 ? Phase::kUnsent : Phase::kFollowed),
      open_link_(plan_.on_end ? nullptr : link.hold()),
      output_credit_(plan_.wants_output ? link.window() : 0),
      output_window_(output_credit_) {}

msg::FollowCommand RemoteCommand::follow_request() const {
  msg::FollowCommand request{
      .job = plan_.job,
      .wants_output = plan_.wants_output && !terminated_ && phase_ != Phase::kReleased,
      .output_offset = output_received_,
      .output_credit = output_credit_,
      .unconfirmed_start = unconfirmed_start_};
  request.id = id_;
  return request;
}

Status RemoteCommand::start(uint64_t connection) {
  Lock lock(mutex_);
  if (failure_ && failure_->code != kCommandNeverArrived) return *failure_;
  if (phase_ != Phase::kUnsent) return Error{EINTR, "interrupted"};
  const msg::StartCommand request{.follow = follow_request(),
                                  .spec = plan_.spec.value_or(CommandSpec()),
                                  .adopted_pid = plan_.adopted_pid,
                                  .grace_ms = static_cast<uint64_t>(plan_.grace / 1ms)};
  auto done = [self = shared_from_this(), wait = link_.count_wait()](const Status& reply) {
    if (!reply && reply.code() != ECONNRESET) self->fail(reply.error());
  };
  const Status sent = link_.send(request, std::move(done), {.connection = connection});
  if (sent.code() == ECONNRESET) return Error{kCommandNeverArrived, sent.error().message};
  TRY(sent);
  failure_.reset();
  phase_ = Phase::kFollowed;
  connection_ = unconfirmed_start_ = connection;
  sent_ = confirmed_;
  lock.unlock();
  flush();
  return {};
}

void RemoteCommand::resume() {
  const Lock lock(mutex_);
  const uint64_t connection = link_.connection();
  if (phase_ == Phase::kUnsent || connection == 0 || connection == connection_) return;
  connection_ = connection;
  sent_ = confirmed_;
  check_sent(link_.send(follow_request(), ignore_reply, {.connection = connection}));
  if (phase_ == Phase::kReleased) return send_release();
  connection_lost_ = false;
  connection_news_ = true;
  changed_.notify_all();
  if (!unconfirmed_.empty()) owner_.tend_soon();
}

void RemoteCommand::note_disconnected() {
  const Lock lock(mutex_);
  if (std::exchange(connection_, 0) != 0) disconnected_at_ = Clock::now();
  if (phase_ == Phase::kReleased && plan_.job != 0) owner_.forget();
}

bool RemoteCommand::tend() {
  flush();
  const Lock lock(mutex_);
  if (connection_ != 0 || phase_ == Phase::kUnsent || !open_link_) return false;
  const Clock::duration outage = Clock::now() - disconnected_at_;
  if (outage > kNoticeableOutage && !std::exchange(connection_lost_, true)) {
    connection_news_ = true;
    changed_.notify_all();
  }
  const Status link = link_.admit();
  if (link.code() != ESTALE && outage <= plan_.grace) return true;
  const std::string fate = plan_.job != 0 ? "the job is out of reach" : "the command was cut off";
  set_failure(link.code() == ESTALE
                  ? link.error().within(fate)
                  : Error{ETIMEDOUT, fate + ": there was no connection for as long as --grace"});
  // What is still to be sent goes with the next connection, but no longer asks for one.
  open_link_.reset();
  return false;
}

Result<RemoteCommand::Event> RemoteCommand::next() {
  const size_t window = link_.window();
  Lock lock(mutex_);
  TRY(wait_until(changed_, lock, [this]() REQUIRES(mutex_) {
    return !events_.empty() || input_news_ || connection_news_ || failure_;
  }));
  if (std::exchange(connection_news_, false)) return ConnectionChanged{connection_lost_};
  if (std::exchange(input_news_, false)) {
    const uint64_t allowed = std::max<uint64_t>(input_allowed_, input_taken_ + window);
    return InputCredit{allowed - std::exchange(input_allowed_, allowed)};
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
  const Lock lock(mutex_);
  output_window_ -= spent;
  if (phase_ != Phase::kFollowed || output_window_ > window - window / 4) return;
  msg::GrantOutput grant{.received = output_received_, .credit = window - output_window_};
  grant.id = id_;
  output_window_ += grant.credit;
  output_credit_ += grant.credit;
  if (connection_ == 0) return;
  // Reserving a share lets the window measure the output, so that it grows to fit the link.
  check_sent(link_.send(grant, ignore_reply,
                        {.credit = link_.try_reserve(grant.credit), .connection = connection_}));
}

Status RemoteCommand::send_input(std::string data) {
  if (plan_.spec && !plan_.spec->has_input) return {};
  {
    const Lock lock(mutex_);
    if (input_queued_ + data.size() > input_allowed_)
      return Error{EPROTO, "more input than the command has asked for"};
    input_queued_ += data.size();
  }
  control({.action = ControlAction::kInput, .data = std::move(data)});
  return {};
}

void RemoteCommand::close_output(OutputStream stream) {
  control({.action = ControlAction::kCloseOutput, .number = static_cast<int>(stream)});
}

void RemoteCommand::signal(int number) {
  control({.action = ControlAction::kSignal, .number = number});
}

void RemoteCommand::resize(TerminalSize size) {
  control({.action = ControlAction::kResize, .size = size});
}

void RemoteCommand::note_exit() { control({.action = ControlAction::kNoteExit}); }

void RemoteCommand::terminate() {
  Lock lock(mutex_);
  if (std::exchange(terminated_, true)) return;
  if (phase_ == Phase::kUnsent) {
    phase_ = Phase::kReleased;
    set_failure({EINTR, "interrupted"});
    return owner_.forget();
  }
  lock.unlock();
  control({.action = ControlAction::kTerminate});
}

void RemoteCommand::release() {
  const Lock lock(mutex_);
  if (std::exchange(phase_, Phase::kReleased) == Phase::kReleased) return;
  if (connection_ == 0)
    owner_.forget();
  else
    send_release();
}

void RemoteCommand::send_release() {
  unconfirmed_.clear();
  msg::ReleaseCommand request;
  request.id = id_;
  const auto done = [forget = owner_.forget](const Status& reply) {
    if (reply) forget();
  };
  (void)link_.send(request, done, {.connection = connection_});
}

void RemoteCommand::control(msg::ControlCommand request) {
  {
    const Lock lock(mutex_);
    if (phase_ == Phase::kReleased) return;
    request.id = id_;
    request.serial = confirmed_ + unconfirmed_.size() + 1;
    unconfirmed_.push_back(std::make_shared<const msg::ControlCommand>(std::move(request)));
  }
  flush();
}

// One thread at a time sends, and takes along what others add meanwhile.
void RemoteCommand::flush() {
  Lock lock(mutex_);
  if (std::exchange(flushing_, true)) return;
  while (phase_ == Phase::kFollowed && connection_ != 0 &&
         sent_ < confirmed_ + unconfirmed_.size()) {
    const std::shared_ptr<const msg::ControlCommand> request = unconfirmed_[sent_++ - confirmed_];
    const uint64_t connection = connection_;
    lock.unlock();
    const Result<Permit> room =
        request->data.empty() ? Permit() : link_.reserve(request->data.size());
    const Status sent =
        room ? link_.send(*request, ignore_reply, {.credit = *room, .connection = connection})
             : room.error();
    lock.lock();
    if (sent || connection != connection_) continue;
    sent_ = std::clamp(request->serial - 1, confirmed_, sent_);
    // This thread was interrupted, or the connection is ending.
    if (sent.code() == EINTR)
      owner_.tend_soon();
    else
      check_sent(sent);
    break;
  }
  flushing_ = false;
}

Status RemoteCommand::receive(msg::CommandProgress progress) {
  const Lock lock(mutex_);
  if (phase_ != Phase::kFollowed) return {};
  if (progress.serial > confirmed_ + unconfirmed_.size() || progress.input_taken > input_queued_)
    return Error{EPROTO, "a command took input that was never sent"};
  unconfirmed_start_ = 0;
  if (!std::exchange(started_, true)) events_.emplace_back(Started{});
  for (; confirmed_ < progress.serial; ++confirmed_, unconfirmed_.pop_front())
    if (unconfirmed_.front()->action == ControlAction::kSignal)
      events_.emplace_back(SignalDelivered{});
  sent_ = std::max(sent_, confirmed_);
  input_news_ |= progress.input_taken > input_taken_;
  input_taken_ = std::max(input_taken_, progress.input_taken);
  changed_.notify_all();
  return {};
}

Status RemoteCommand::skip_to(uint64_t offset) {
  if (offset == output_received_) return {};
  if (offset < output_received_ || plan_.job == 0 || offset > uint64_t{INT64_MAX})
    return Error{EPROTO, "a command's output is out of order"};
  events_.emplace_back(OutputMissed{offset - std::exchange(output_received_, offset)});
  return {};
}

Status RemoteCommand::receive(msg::CommandOutput output) {
  const Lock lock(mutex_);
  const size_t cost = output.data.size() + kOutputPieceCost;
  if (cost > output_credit_) return Error{EPROTO, "a command's output went past its credit"};
  if (output.stream > OutputStream::kStderr) return Error{EPROTO, "output on an unknown stream"};
  output_credit_ -= cost;
  if (phase_ != Phase::kFollowed || failure_) return {};
  TRY(skip_to(output.offset));
  output_received_ += output.data.size();
  events_.emplace_back(std::move(output));
  changed_.notify_all();
  return {};
}

Status RemoteCommand::receive(msg::CommandEnded ended) {
  using enum msg::CommandEnded::Outcome;
  Lock lock(mutex_);
  if (phase_ != Phase::kFollowed) return {};
  if (ended.outcome == kNeverArrived) {
    if (unconfirmed_start_ == 0 || unconfirmed_start_ == connection_)
      return Error{EPROTO, "a command that was sent is said never to have arrived"};
    if (!terminated_) {
      phase_ = Phase::kUnsent;
      connection_ = unconfirmed_start_ = 0;
      set_failure({kCommandNeverArrived, "the connection to the sandbox was lost"});
      return {};
    }
  }
  phase_ = Phase::kReleased;
  send_release();
  ended.problem = printable(std::string_view(ended.problem).substr(0, kMaxProblemLength));
  if (plan_.on_end) {
    lock.unlock();
    plan_.on_end(ended);
    return {};
  }
  if (failure_) return {};
  // The sandbox's disk was too full for the rest.
  if (plan_.wants_output && !terminated_ && ended.output_size > output_received_) {
    if (plan_.job == 0 && ended.outcome == kExited)
      set_failure({EIO, "the command exited with " + std::to_string(ended.status) +
                            ", but the sandbox could not keep all of its output"});
    if (plan_.job != 0) TRY(skip_to(ended.output_size));
  }
  if (ended.outcome != kExited) set_failure({EIO, ended.problem});
  if (!failure_) events_.emplace_back(std::move(ended));
  changed_.notify_all();
  return {};
}

void RemoteCommand::check_sent(const Status& sent) {
  if (!sent && sent.code() != ECONNRESET) set_failure(sent.error());
}

void RemoteCommand::set_failure(Error error) {
  if (!failure_ || failure_->code == kCommandNeverArrived) failure_ = std::move(error);
  changed_.notify_all();
}

void RemoteCommand::fail(Error error) {
  const Lock lock(mutex_);
  set_failure(std::move(error));
}

void RemoteCommand::shut_down(const Error& why) {
  fail({why.code,
        why.message + (plan_.job == 0 ? ", and the command with it" : "; the job goes on")});
  if (plan_.on_end) release();
  if (plan_.job == 0) terminate();
}

bool RemoteCommand::is_running() const {
  const Lock lock(mutex_);
  return plan_.job == 0 && phase_ == Phase::kFollowed;
}

}  // namespace hermitfs
