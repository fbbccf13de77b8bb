#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <variant>

#include "base/mutex.h"
#include "wire/command_messages.h"
#include "wire/link.h"

namespace hermitfs {

// How much input a command takes before it has given any InputCredit.
inline constexpr size_t kFirstInputCredit = kPieceSize;

// A command in the sandbox. One thread may read its events while another sends to it.
class RemoteCommand : public std::enable_shared_from_this<RemoteCommand> {
 public:
  struct InputCredit {
    size_t bytes = 0;
  };
  struct SignalDelivered {};
  struct Adopted {};
  using Event =
      std::variant<msg::CommandOutput, InputCredit, SignalDelivered, Adopted, msg::CommandEnded>;

  RemoteCommand(Link& link, uint64_t id, uint64_t connection, size_t output_credit);

  // Waits for what happens next; CommandEnded is the last. The command is held back while this is
  // not called. ECONNRESET once it was cut off.
  Result<Event> next();

  // Within the credit given. Empty `data` is the end. It waits for room on the link.
  Status send_input(std::string data);
  void close_output(OutputStream stream);
  void signal(int number);
  void resize(TerminalSize size);
  // Terminates the command, unless it has ended already.
  void abandon();
  // Tells the agent that an adopted command has exited.
  void release();

 private:
  friend class Commands;

  // A request that is lost needs no handling, since the command is lost with it.
  template <class Request>
  void send(Request request, Permit credit = nullptr, std::function<void()> on_reply = nullptr);
  void renew_output_credit(size_t spent);
  Status receive(msg::CommandOutput output);
  Status receive(msg::InputTaken taken);
  Status receive(msg::CommandEnded ended);
  void add_receipt(Event receipt);
  void fail(Error error);

  Link& link_;
  const uint64_t id_;
  const uint64_t connection_;

  Mutex mutex_;  // never held while calling the Link
  std::condition_variable changed_;
  std::deque<Event> events_ GUARDED_BY(mutex_);  // bounded by the output credit
  std::optional<Error> failure_ GUARDED_BY(mutex_);
  bool ended_ GUARDED_BY(mutex_) = false;
  size_t output_credit_ GUARDED_BY(mutex_);          // what the agent may still send
  size_t output_window_ GUARDED_BY(mutex_);          // that, plus the output in events_
  size_t input_unconfirmed_ GUARDED_BY(mutex_) = 0;  // sent, and not yet taken by the command
  size_t input_window_ GUARDED_BY(mutex_) = kFirstInputCredit;  // that, plus the caller's credit
  bool input_taken_ GUARDED_BY(mutex_) = false;                 // since the last InputCredit
};

// The host's side of the command service. Make it before the Link is opened, and close the Link
// before destroying it.
class Commands {
 public:
  explicit Commands(Link& link);

  // Sends the request without waiting, on `connection` alone. The caller holds Link::hold() for as
  // long as it follows the command.
  Result<std::shared_ptr<RemoteCommand>> start(CommandSpec spec, uint64_t connection);
  // Likewise for a process that waits on a provider's terminal. Start it at the Adopted event.
  Result<std::shared_ptr<RemoteCommand>> adopt(int pid, uint64_t connection);
  // Ends every command with this error, and refuses new ones with it.
  void shut_down(const Error& why);
  size_t running() const;

 private:
  template <class Event>
  void subscribe();
  template <class Request>
  Result<std::shared_ptr<RemoteCommand>> launch(Request request, uint64_t connection,
                                                size_t output_credit);
  void fail_all();

  Link& link_;
  mutable Mutex mutex_;
  // A command stays, even if abandoned, until the agent reports its end. An event with any other id
  // is a protocol violation.
  std::map<uint64_t, std::shared_ptr<RemoteCommand>> commands_ GUARDED_BY(mutex_);
  uint64_t last_id_ GUARDED_BY(mutex_) = 0;
  std::optional<Error> shutdown_error_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
