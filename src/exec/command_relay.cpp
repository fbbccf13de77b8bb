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

// Returns once the caller has left, or a stop is requested.
void forward_requests(const std::stop_token& stop, RemoteCommand& command,
                      ControlConnection& caller) {
  const std::stop_callback wake(stop, [&] { ::shutdown(caller.fd(), SHUT_RD); });
  const InterruptScope scope([&] { return stop.stop_requested() || caller.peer_left(); });
  for (;;) {
    const Result<ControlMessage> message = caller.receive();
    if (!message || !forward_request(command, *message)) break;
  }
  command.abandon();
}

// A caller that does not read makes this wait, which holds back its own command alone.
Result<int> forward_events(RemoteCommand& command, ControlConnection& caller) {
  for (;;) {
    RemoteCommand::Event event = TRY(command.next());
    if (const auto* ended = std::get_if<msg::CommandEnded>(&event)) {
      if (!ended->problem.empty()) caller.notice(ended->problem);
      return ended->status;
    }
    if (auto* output = std::get_if<msg::CommandOutput>(&event))
      TRY(caller.send(ctl::Output{output->stream, std::move(output->data)}));
    else if (const auto* credit = std::get_if<RemoteCommand::InputCredit>(&event))
      TRY(caller.send(ctl::InputCredit{credit->bytes}));
    else
      TRY(caller.send(ctl::SignalDelivered{}));
  }
}

}  // namespace

Result<int> relay_command(Commands& commands, CommandSpec spec, uint64_t connection,
                          ControlConnection& caller) {
  const std::shared_ptr<RemoteCommand> command = TRY(commands.start(std::move(spec), connection));
  const std::jthread requests(forward_requests, std::ref(*command), std::ref(caller));
  return forward_events(*command, caller);
}

}  // namespace hermitfs
