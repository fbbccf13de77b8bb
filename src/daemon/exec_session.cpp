#include "daemon/exec_session.h"

#include <fmt/core.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <thread>

#include "base/interrupt.h"
#include "daemon/terminal_session.h"

namespace hermitfs {
namespace {

Status steer_command(RemoteCommand& command, const ControlMessage& message) {
  if (message.name == ctl::Input::kName)
    return command.send_input(TRY(decode<ctl::Input>(message.payload)).data);
  if (message.name == ctl::Signal::kName)
    command.signal(TRY(decode<ctl::Signal>(message.payload)).number);
  if (message.name == ctl::Resize::kName)
    command.resize(TRY(decode<ctl::Resize>(message.payload)).size);
  if (message.name == ctl::CloseOutput::kName)
    command.close_output(TRY(decode<ctl::CloseOutput>(message.payload)).stream);
  return {};
}

// Returns once the caller has left, or a stop is requested.
void pass_on_requests(const std::stop_token& stop, RemoteCommand& command,
                      ControlConnection& caller) {
  const std::stop_callback wake(stop, [&] { ::shutdown(caller.fd(), SHUT_RD); });
  const InterruptScope scope([&] { return stop.stop_requested() || caller.peer_left(); });
  for (;;) {
    const Result<ControlMessage> message = caller.receive();
    if (!message || !steer_command(command, *message)) break;
  }
  command.abandon();
}

// A caller that does not read makes this wait, which holds back its own command alone.
Result<int> pass_on_events(RemoteCommand& command, ControlConnection& caller) {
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

Result<int> follow_command(const ExecContext& context, CommandSpec spec, uint64_t connection,
                           ControlConnection& caller) {
  // A caller that gave up while the sandbox was awaited must not have its command run after all.
  if (caller.peer_left()) return Error{EINTR, "interrupted"};
  if (spec.terminal && context.sandbox.lends_terminals())
    return run_on_lent_terminal(context.sandbox, context.commands, connection, spec, caller);
  const std::shared_ptr<RemoteCommand> command =
      TRY(context.commands.start(std::move(spec), connection));
  const std::jthread requests(pass_on_requests, std::ref(*command), std::ref(caller));
  return pass_on_events(*command, caller);
}

Result<int> follow_mirrored_command(const ExecContext& context, CommandSpec spec,
                                    ControlConnection& caller) {
  const Turn turn = TRY(context.mirror->before_command());
  const Result<int> status = follow_command(context, std::move(spec), turn.connection, caller);
  const Result<SyncReport> report = context.mirror->after_command(turn, static_cast<bool>(status));
  if (report)
    for (const std::string& notice : report->notices) caller.notice(notice);
  if (status && !report)
    return report.error().within(
        fmt::format("the command exited with {}, but its changes are not all here yet", *status));
  return status;
}

}  // namespace

Result<ctl::ExitStatus> run_exec_session(const ExecContext& context, CommandSpec spec,
                                         ControlConnection& caller) {
  const Permit open_channel = context.link.hold();
  context.mount.write_back();
  const Result<int> status =
      context.mirror
          ? follow_mirrored_command(context, std::move(spec), caller)
          : follow_command(context, std::move(spec), TRY(context.link.connect()), caller);
  context.mount.catch_up();
  // Neither the arguments nor the environment, which may hold secrets.
  spdlog::debug("a command ended: {}", status ? std::to_string(*status) : status.error().message);
  return ctl::ExitStatus{TRY(status)};
}

}  // namespace hermitfs
