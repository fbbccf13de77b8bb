#include <sys/socket.h>

#include <thread>

#include "base/interrupt.h"
#include "exec/relay.h"

namespace hermitfs {
namespace {

Status forward_request(RemoteCommand& command, const ControlMessage& message) {
  if (message.is<ctl::Input>())
    return command.send_input(TRY(decode<ctl::Input>(message.payload)).data);
  if (message.is<ctl::Signal>()) command.signal(TRY(decode<ctl::Signal>(message.payload)).number);
  if (message.is<ctl::Resize>()) command.resize(TRY(decode<ctl::Resize>(message.payload)).size);
  if (message.is<ctl::CloseOutput>())
    command.close_output(TRY(decode<ctl::CloseOutput>(message.payload)).stream);
  return {};
}

// Returns once the caller has left, or a stop is requested. What it sent before that still counts.
void forward_requests(const std::stop_token& stop, RemoteCommand& command,
                      ControlConnection& caller, const std::function<void()>& on_done) {
  const std::stop_callback wake(stop, [&] { ::shutdown(caller.fd(), SHUT_RD); });
  const InterruptScope scope([&] { return stop.stop_requested() || caller.peer_left(); });
  for (;;) {
    const Result<ControlMessage> message = caller.receive();
    if (!message || !forward_request(command, *message)) break;
  }
  on_done();
}

Status forward_event(RemoteCommand::Event& event, ControlConnection& caller) {
  if (auto* output = std::get_if<msg::CommandOutput>(&event))
    return caller.send(ctl::Output{output->stream, std::move(output->data)});
  if (const auto* credit = std::get_if<RemoteCommand::InputCredit>(&event))
    return caller.send(ctl::InputCredit{credit->bytes});
  if (const auto* missed = std::get_if<RemoteCommand::OutputMissed>(&event))
    return caller.send(ctl::OutputMissed{missed->bytes});
  if (const auto* connection = std::get_if<RemoteCommand::ConnectionChanged>(&event))
    return caller.send(ctl::ConnectionChanged{connection->lost});
  if (std::holds_alternative<RemoteCommand::SignalDelivered>(event))
    return caller.send(ctl::SignalDelivered{});
  return {};
}

}  // namespace

CommandRelay::CommandRelay(RemoteCommand& command, ControlConnection& caller,
                           std::function<void()> on_done)
    : command_(command),
      caller_(caller),
      requests_(forward_requests, std::ref(command), std::ref(caller), std::move(on_done)) {}

// A caller that does not read makes this wait, which holds back its own command alone.
Result<int> CommandRelay::run() {
  for (;;) {
    RemoteCommand::Event event = TRY(command_.next());
    if (const auto* ended = std::get_if<msg::CommandEnded>(&event)) {
      if (!ended->problem.empty()) caller_.notice(ended->problem);
      return ended->status;
    }
    TRY(forward_event(event, caller_));
  }
}

}  // namespace hermitfs
