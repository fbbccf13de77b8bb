#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <variant>

#include "wire/command_messages.h"
#include "wire/link.h"

namespace hermitfs {

// How much input a command takes before it has given any InputCredit.
inline constexpr size_t kFirstInputCredit = kPieceSize;

// A command in the sandbox. One thread may follow it with next() while another steers it.
class RemoteCommand : public std::enable_shared_from_this<RemoteCommand> {
 public:
  struct InputCredit {
    size_t bytes = 0;
  };
  struct SignalDelivered {};
  struct Adopted {};
  using Event =
      std::variant<msg::CommandOutput, InputCredit, SignalDelivered, Adopted, msg::CommandEnded>;

  RemoteCommand(Link& link, uint64_t id, uint64_t connection);

  // Waits for what happens next; CommandEnded is the last. The command is held back while this is
  // not called. ECONNRESET once it was cut off.
  Result<Event> next();

  // Within the credit given. Empty `data` is the end. It waits for room on the link.
  Status send_input(std::string data);
  void close_output(OutputStream stream);
  void signal(int number);
  void resize(TerminalSize size);
  // Has the command ended in the sandbox, unless it is over.
  void abandon();
  // Once an adopted command has exited.
  void release();

 private:
  friend class Commands;

  // A request that is lost needs no handling, since the command is lost with it.
  template <class Request>
  void tell(Request request, Permit credit = nullptr, std::function<void()> arrived = nullptr);
  Status launch(CommandSpec spec);
  Status launch_adopted(int pid);
  template <class Request>
  Status send_first(const Request& request, std::optional<Event> receipt);
  void renew_output_credit(size_t spent);
  Status receive(msg::CommandOutput output);
  Status receive(msg::InputTaken taken);
  Status receive(msg::CommandEnded ended);
  void confirm(Event receipt);
  void fail(Error error);

  Link& link_;
  const uint64_t id_;
  const uint64_t connection_;

  std::mutex mutex_;  // guards the rest; never held while calling the Link
  std::condition_variable changed_;
  std::deque<Event> events_;  // output within its credit, signals' receipts and the end
  std::optional<Error> failure_;
  bool over_ = false;
  size_t output_credit_ = 0;  // what the agent may still send
  size_t output_open_ = 0;    // that, and what it sent that next() has not returned
  size_t input_unconfirmed_ = 0;
  size_t input_open_ = kFirstInputCredit;  // that, and the credit that the caller has left
  bool input_taken_ = false;               // since the last InputCredit
};

// The host's side of the command service. Make it before the Link is opened, and close the Link
// before destroying it.
class Commands {
 public:
  explicit Commands(Link& link);

  // Sends the request without waiting, on `connection` alone. The caller holds Link::hold() for as
  // long as it follows the command.
  Result<std::shared_ptr<RemoteCommand>> start(CommandSpec spec, uint64_t connection);
  // Likewise for a process that waits on a terminal of the provider's. It may go ahead at Adopted.
  Result<std::shared_ptr<RemoteCommand>> adopt(int pid, uint64_t connection);
  // Ends every command with this error, and refuses new ones with it.
  void shut_down(const Error& why);
  size_t running() const;

 private:
  template <class Event>
  void subscribe();
  Result<std::shared_ptr<RemoteCommand>> add(uint64_t connection,
                                             const std::function<Status(RemoteCommand&)>& launch);
  void cut_off();

  Link& link_;
  mutable std::mutex mutex_;  // guards the rest
  // Until the agent reports its end, also one that was abandoned: any other id is a violation.
  std::map<uint64_t, std::shared_ptr<RemoteCommand>> commands_;
  uint64_t last_id_ = 0;
  std::optional<Error> refusal_;
};

}  // namespace hermitfs
