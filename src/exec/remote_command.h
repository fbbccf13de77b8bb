#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "base/mutex.h"
#include "wire/command_messages.h"
#include "wire/link.h"

namespace hermitfs {

// How much input a command takes before it has given any InputCredit.
inline constexpr size_t kFirstInputCredit = kPieceSize;

// The error of a command whose start was lost with its connection. It has not run, and may be
// started again.
inline constexpr int kCommandNeverArrived = ENOMSG;

// Which command to follow, and how.
struct CommandPlan {
  // At most one of these two says what to start. With neither, `job` exists already.
  std::optional<CommandSpec> spec;
  int adopted_pid = 0;

  JobId job = 0;
  bool wants_output = false;
  // How long the host, and the sandbox too, wait for a connection before they give the command up.
  Clock::duration grace{};
  // In place of next(), for a job that is only watched. It runs on the Link's thread. Such a
  // follower has no grace, and lets the link rest.
  std::function<void(const msg::CommandEnded&)> on_end;
};

// A command in the sandbox, followed from one connection to the next. One thread may read its
// events while another sends to it. Its owner calls terminate() or release() when it is done.
class RemoteCommand : public std::enable_shared_from_this<RemoteCommand> {
 public:
  struct Started {};
  struct InputCredit {
    size_t bytes = 0;
  };
  struct SignalDelivered {};
  // A job's output that the sandbox has not kept.
  struct OutputMissed {
    uint64_t bytes = 0;
  };
  // The connection has been gone for a noticeable time, or there is a new one.
  struct ConnectionChanged {
    bool lost = false;
  };
  using Event = std::variant<msg::CommandOutput, Started, InputCredit, SignalDelivered,
                             OutputMissed, ConnectionChanged, msg::CommandEnded>;

  // How it reaches the table that holds it.
  struct Owner {
    std::function<void()> forget;
    std::function<void()> tend_soon;
  };

  RemoteCommand(Link& link, uint64_t id, CommandPlan plan, Owner owner);

  // Sends the request without waiting, on `connection` alone.
  Status start(uint64_t connection);

  // Waits for what happens next; CommandEnded, with Outcome::kExited, is the last. The command is
  // held back while this is not called.
  Result<Event> next();

  // Each of these reaches the command once and in order, however long the link is down.

  // Within the credit given. Empty `data` is the end. It waits for room on a link that is up.
  Status send_input(std::string data);
  void close_output(OutputStream stream);
  void signal(int number);
  void resize(TerminalSize size);
  // Ends the command, unless it has ended already. No more output comes.
  void terminate();
  // Tells the sandbox that an adopted command has exited.
  void note_exit();

  // Stops following a job, which goes on.
  void release();

 private:
  friend class Commands;

  enum class Phase {
    kUnsent,  // the sandbox does not have it
    kFollowed,
    kReleased,  // it stays in the table until the sandbox has heard that
  };

  // These are for Commands.
  void resume();
  void note_disconnected();
  // Does what may wait, or depends on the time. False if there is no need to call it again.
  bool tend();
  void shut_down(const Error& why);
  // True for a command that is not a job, until its end is known.
  bool is_running() const;
  Status receive(msg::CommandProgress progress);
  Status receive(msg::CommandOutput output);
  Status receive(msg::CommandEnded ended);
  void fail(Error error);

  void control(msg::ControlCommand request);
  void flush();
  void renew_output_credit(size_t spent);
  msg::FollowCommand follow_request() const REQUIRES(mutex_);
  Status skip_to(uint64_t offset) REQUIRES(mutex_);
  void send_release() REQUIRES(mutex_);
  // A request that is lost with its connection needs no handling, since resume() makes up for it.
  void check_sent(const Status& sent) REQUIRES(mutex_);
  void set_failure(Error error) REQUIRES(mutex_);

  Link& link_;
  const uint64_t id_;
  const CommandPlan plan_;
  const Owner owner_;

  // Held while sending all but input, which keeps requests in order. Never held during a wait.
  mutable Mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ GUARDED_BY(mutex_);
  Permit open_link_ GUARDED_BY(mutex_);
  uint64_t connection_ GUARDED_BY(mutex_) = 0;         // that it is followed on; 0 if none
  uint64_t unconfirmed_start_ GUARDED_BY(mutex_) = 0;  // see msg::FollowCommand
  Clock::time_point disconnected_at_ GUARDED_BY(mutex_) = Clock::now();

  std::deque<Event> events_ GUARDED_BY(mutex_);  // bounded by the output credit
  std::optional<Error> failure_ GUARDED_BY(mutex_);
  bool started_ GUARDED_BY(mutex_) = false;
  bool terminated_ GUARDED_BY(mutex_) = false;
  bool connection_lost_ GUARDED_BY(mutex_) = false;
  bool connection_news_ GUARDED_BY(mutex_) = false;  // since the last ConnectionChanged

  // Those after serial number `confirmed_`. The input credit bounds their size.
  std::deque<std::shared_ptr<const msg::ControlCommand>> unconfirmed_ GUARDED_BY(mutex_);
  uint64_t confirmed_ GUARDED_BY(mutex_) = 0;
  uint64_t sent_ GUARDED_BY(mutex_) = 0;  // the last serial number on this connection
  bool flushing_ GUARDED_BY(mutex_) = false;

  uint64_t output_received_ GUARDED_BY(mutex_) = 0;
  size_t output_credit_ GUARDED_BY(mutex_);  // what the agent may still send
  size_t output_window_ GUARDED_BY(mutex_);  // that, plus the output in events_

  // Bytes since the start.
  uint64_t input_allowed_ GUARDED_BY(mutex_) = kFirstInputCredit;
  uint64_t input_queued_ GUARDED_BY(mutex_) = 0;
  uint64_t input_taken_ GUARDED_BY(mutex_) = 0;
  bool input_news_ GUARDED_BY(mutex_) = false;  // since the last InputCredit
};

}  // namespace hermitfs
