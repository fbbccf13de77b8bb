#include "agent/supervisor.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <list>
#include <map>

#include "agent/adopted_command.h"
#include "agent/command_record.h"
#include "agent/frame_socket.h"
#include "agent/running_command.h"
#include "base/process.h"

namespace hermitfs {
namespace {

using EndOutcome = msg::CommandEnded::Outcome;

// While the host follows a command, no more than this is read ahead of what was sent, so that
// Ctrl-C is not followed by a whole spool of output.
constexpr size_t kMaxOutputReadAhead = 2 * kPieceSize;
// An idle host pings only every 10 s, so a connection that is open gets at least this much grace.
constexpr auto kMinGraceWhileConnected = 4 * kHostAlivePeriod;
constexpr auto kJobTimeToCleanUp = 5s;
// A job's output is saved now and then, to outlast a restart of the sandbox.
constexpr auto kMinSavePeriod = 5s;
constexpr auto kSavePeriodPerMiB = 4s;

// As in a shell: 127 for a program that is missing, and 126 for one that cannot run.
uint8_t status_of_failed_start(const Error& error) {
  if (error.code == ENOENT) return 127;
  return error.code == ENOEXEC ? 126 : kCommandFailed;
}

// Callbacks only change the state and call changed(). update() then draws every conclusion.
class Supervisor {
 public:
  explicit Supervisor(SupervisorDescriptors descriptors)
      : folder_(std::move(descriptors.folder)), listener_(std::move(descriptors.listener)) {
    add_connection(std::move(descriptors.agent));
  }

  Status run() {
    signals_ = TRY(open_signal_fd({SIGCHLD, SIGTERM}));
    loop_.watch(signals_.get(), POLLIN, [this] { handle_signal(); });
    loop_.run();
    return {};
  }

 private:
  struct Connection {
    std::unique_ptr<FrameSocket> socket;
    // Its id is 0 until the agent has sent it. Its offset and credit move with what is sent.
    msg::FollowCommand follow;
    bool progress_due = false;
    bool end_sent = false;
  };

  void add_connection(UniqueFd socket) {
    Connection& connection = connections_.emplace_back();
    connection.socket = std::make_unique<FrameSocket>(
        loop_,
        [this, &connection](const Frame& frame) {
          if (!handle(connection, frame)) connection.socket->close();
          note_activity(connection);
        },
        [this, &connection] { note_activity(connection); });
    connection.socket->open(std::move(socket));
  }

  void accept_connections() {
    while (UniqueFd socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)})
      add_connection(std::move(socket));
  }

  // A connection that follows nothing only asks whether this process lives.
  void note_activity(const Connection& connection) {
    if (connection.follow.id != 0) host_heard_ = Clock::now();
    changed();
  }

  Status handle(Connection& connection, const Frame& frame) {
    if (frame.method == msg::Supervise::kMethod && !record_)
      begin(TRY(decode<msg::Supervise>(frame.payload)));
    else if (frame.method == msg::FollowCommand::kMethod)
      follow(connection, TRY(decode<msg::FollowCommand>(frame.payload)));
    else if (frame.method == msg::ControlCommand::kMethod)
      control(connection, TRY(decode<msg::ControlCommand>(frame.payload)));
    else if (frame.method == msg::GrantOutput::kMethod)
      grant(connection, TRY(decode<msg::GrantOutput>(frame.payload)));
    else if (frame.method == msg::ReleaseCommand::kMethod)
      release(connection);
    return {};
  }

  void begin(const msg::Supervise& order) {
    record_.emplace(order.record);
    if (!order.start) return replay();
    if (const Status started = start(*order.start, order.folder_path); started)
      is_job_ = order.start->follow.job != 0;
    else
      end_ = {.status = status_of_failed_start(started.error()),
              .problem = started.error().message};
    folder_ = {};
    if (listener_) {
      grace_ = std::chrono::milliseconds(order.start->grace_ms);
      loop_.watch(listener_.get(), POLLIN, [this] { accept_connections(); });
    }
    if (!is_job_) tick();
  }

  Status start(const msg::StartCommand& request, const std::string& folder_path) {
    const auto on_change = [this] { changed(); };
    const auto on_output = [this](OutputStream stream, std::string_view data) {
      keep_output(stream, data);
    };
    if (request.adopted_pid != 0)
      command_ = TRY(AdoptedCommand::adopt(loop_, request.adopted_pid, on_change));
    else
      command_ = TRY(RunningCommand::start(loop_, request.spec, {folder_.get(), folder_path},
                                           {on_output, on_change}));
    was_started_ = true;
    return {};
  }

  void replay() {
    const CommandRecord::Content content = record_->load();
    is_job_ = content.job.has_value();
    end_ = content.end.value_or(lost_command());
    spool_ = record_->load_output();
    was_started_ = retired_ = true;
  }

  void follow(Connection& connection, const msg::FollowCommand& request) {
    // The agent of an earlier connection may not have noticed its end.
    for (Connection& other : connections_)
      if (&other != &connection && other.follow.id == request.id) other.socket->close();
    connection.follow = request;
    connection.progress_due = true;
    if (!is_job_) spool_.drop_before(request.output_offset);
  }

  void control(Connection& connection, msg::ControlCommand request) {
    using enum msg::ControlCommand::Action;
    msg::CommandProgress& progress = progress_[connection.follow.id];
    if (request.serial != progress.serial + 1) return;
    ++progress.serial;
    // Input is confirmed when it is taken, which spares a message for each piece.
    if (request.action != kInput) connection.progress_due = true;
    if (request.action == kTerminate) connection.follow.wants_output = false;
    if (!command_) return;
    switch (request.action) {
      case kInput: {
        auto on_taken = [this, id = connection.follow.id, size = request.data.size()] {
          note_input_taken(id, size);
        };
        return command_->add_input(std::move(request.data), on_taken);
      }
      case kSignal:
        handlers_done_ = Clock::now() + kTimeToCleanUp;
        return command_->signal(request.number);
      case kResize:
        return command_->resize(request.size);
      case kCloseOutput:
        return command_->close_output(static_cast<OutputStream>(request.number));
      case kTerminate:
        return terminate();
      case kNoteExit:
        return command_->note_exit();
    }
  }

  void note_input_taken(uint64_t follower, size_t size) {
    const auto progress = progress_.find(follower);
    if (progress == progress_.end()) return;
    progress->second.input_taken += size;
    for (Connection& connection : connections_)
      if (connection.follow.id == follower) connection.progress_due = true;
    changed();
  }

  void grant(Connection& connection, const msg::GrantOutput& request) {
    connection.follow.output_credit += request.credit;
    if (!is_job_) spool_.drop_before(request.received);
  }

  void release(Connection& connection) {
    progress_.erase(connection.follow.id);
    connection.socket->close();
    if (is_job_) return;
    released_ = true;
    if (retired_) record_->remove();
    terminate();
  }

  // A signal that came just before, as Ctrl-C does after a lost connection, gets time to act first.
  void terminate() {
    if (end_ || !command_ || std::exchange(terminating_, true)) return;
    loop_.after(std::max<Clock::duration>(handlers_done_ - Clock::now(), {}),
                [this] { command_->terminate(is_job_ ? kJobTimeToCleanUp : kTimeToCleanUp); });
  }

  // Ends a command that the host has not given up. Should the host return, it is told `why`.
  void end_unasked(const char* why) {
    if (!terminating_ && !end_ && !is_job_) cut_off_ = why;
    host_gone_ = true;
    terminate();
  }

  void handle_signal() {
    if (take_signal(signals_.get()) == SIGTERM) {
      told_to_exit_ = true;
      end_unasked("the command was ended, since its supervisor in the sandbox got SIGTERM");
    } else if (command_) {
      command_->check_for_exit();
    }
    changed();
  }

  void keep_output(OutputStream stream, std::string_view data) {
    changed();
    if (!is_job_ && terminating_ && spool_.is_full()) return;
    spool_.append(stream, data);
    if (!is_job_ || std::exchange(save_due_, true)) return;
    const int64_t mebibytes = std::min<uint64_t>(spool_.end(), OutputSpool::kLimit) >> 20;
    loop_.after(kMinSavePeriod + kSavePeriodPerMiB * mebibytes, [this] {
      save_due_ = false;
      if (!retired_) (void)record_->save_output(spool_);
    });
  }

  void tick() {
    changed();
    if (!retired_) loop_.after(1s, [this] { tick(); });
  }

  void changed() {
    if (!std::exchange(update_due_, true)) loop_.post([this] { update(); });
  }

  void update() {
    update_due_ = false;
    connections_.remove_if([](const Connection& one) { return !one.socket->is_open(); });
    if (!record_) {
      if (connections_.empty()) loop_.stop();
      return;
    }
    check_host();
    if (!end_ && command_->status())
      end_ = {.outcome = cut_off_.empty() ? EndOutcome::kExited : EndOutcome::kFailed,
              .status = static_cast<uint8_t>(*command_->status()),
              .problem = cut_off_,
              .output_size = spool_.end()};
    if (end_ && !retired_ && (is_job_ || released_ || host_gone_)) retire();
    for (Connection& connection : connections_)
      if (connection.follow.id != 0) serve(connection);
    if (!end_) pace_output();
    if (!retired_ || (!connections_.empty() && !told_to_exit_)) return;
    spool_ = {};
    if (!command_ || !command_->has_writers_left() || told_to_exit_) loop_.stop();
  }

  void check_host() {
    if (is_job_ || host_gone_) return;
    // A new supervisor's first connection is an agent's, even before it follows.
    const bool connected =
        std::ranges::any_of(connections_,
                            [](const Connection& one) { return one.follow.id != 0; }) ||
        (progress_.empty() && !connections_.empty());
    const auto grace =
        connected ? std::max<Clock::duration>(grace_, kMinGraceWhileConnected) : grace_;
    if (Clock::now() - host_heard_ >= grace)
      end_unasked(
          "the command was ended, since the sandbox had no connection for as long as --grace");
  }

  void serve(Connection& connection) {
    msg::FollowCommand& follow = connection.follow;
    msg::CommandProgress& progress = progress_[follow.id];
    progress.id = follow.id;
    if (connection.end_sent) return;
    if (std::exchange(connection.progress_due, false) && was_started_)
      connection.socket->send(progress);
    while (follow.wants_output && follow.output_offset < spool_.end()) {
      if (follow.output_credit <= kOutputPieceCost) return;
      const OutputSpool::Slice slice = spool_.read(
          follow.output_offset, std::min(kPieceSize, follow.output_credit - kOutputPieceCost));
      connection.socket->send(
          msg::CommandOutput{follow.id, slice.offset, slice.stream, std::string(slice.data)});
      follow.output_offset = slice.offset + slice.data.size();
      follow.output_credit -= slice.data.size() + kOutputPieceCost;
    }
    if (!end_) return;
    end_->id = follow.id;
    connection.socket->send(*end_);
    connection.end_sent = true;
  }

  // A job drops its oldest output instead of waiting, unless a follower has yet to get that.
  void pace_output() {
    uint64_t needed = spool_.end();
    for (const Connection& connection : connections_)
      if (connection.follow.wants_output && !terminating_)
        needed = std::min(needed, connection.follow.output_offset);
    if (is_job_) spool_.trim_before(needed);
    const bool far_ahead = !is_job_ && spool_.end() - needed >= kMaxOutputReadAhead;
    command_->hold_output(!terminating_ && (spool_.is_full() || far_ahead));
  }

  // Leaves the rest to the record. Those who are connected already are served to the end.
  void retire() {
    retired_ = true;
    if (!listener_) return;
    if (released_) {
      record_->remove();
    } else {
      (void)record_->save_output(spool_);
      // Otherwise the dead socket stays, to show that the command was started.
      if (record_->save_end(*end_)) record_->remove_socket();
    }
    ::shutdown(listener_.get(), SHUT_RD);
    accept_connections();
    loop_.unwatch(listener_.get());
    listener_ = {};
  }

  EventLoop loop_;
  UniqueFd signals_;
  UniqueFd folder_;
  UniqueFd listener_;
  std::list<Connection> connections_;
  // By follower. It outlasts a connection, so that what is sent again is not applied again.
  std::map<uint64_t, msg::CommandProgress> progress_;

  std::optional<CommandRecord> record_;         // from msg::Supervise on
  std::unique_ptr<SupervisedCommand> command_;  // null if `end_` was known from the start
  OutputSpool spool_;
  std::optional<msg::CommandEnded> end_;
  std::string cut_off_;

  Clock::duration grace_{};
  Clock::time_point host_heard_ = Clock::now();
  Clock::time_point handlers_done_;  // by when the command has had time for the last signal

  bool is_job_ = false;
  bool was_started_ = false;
  bool terminating_ = false;
  bool released_ = false;   // nobody will ask for the command again
  bool host_gone_ = false;  // the host is no longer awaited, but may still ask for the record
  bool told_to_exit_ = false;
  bool retired_ = false;
  bool save_due_ = false;
  bool update_due_ = false;
};

}  // namespace

void run_supervisor(SupervisorDescriptors descriptors) {
  ::setsid();
  std::signal(SIGCHLD, SIG_DFL);  // if it were ignored, the exit status would be lost
  (void)Supervisor(std::move(descriptors)).run();
}

msg::CommandEnded lost_command() {
  return {.outcome = EndOutcome::kLost,
          .problem =
              "the command is lost, and its exit status with it: the sandbox restarted, or the "
              "command's supervisor there was killed. It is not run again"};
}

}  // namespace hermitfs
