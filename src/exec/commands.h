#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "exec/remote_command.h"

namespace hermitfs {

// The host's side of the command service. Make it before the Link is opened, and close the Link
// before destroying it.
class Commands {
 public:
  explicit Commands(Link& link);

  // A job that exists is followed at once. Any other command waits for its start(). Unless the plan
  // has `on_end`, the link does not rest while the command is followed.
  Result<std::shared_ptr<RemoteCommand>> add(CommandPlan plan);
  // Ends every command but the jobs, and refuses new ones. All followers get the error `why`. It
  // waits a moment for the commands to clean up.
  void shut_down(const Error& why);
  // Without the jobs.
  size_t running() const;

 private:
  template <class Event>
  void subscribe();
  std::vector<std::shared_ptr<RemoteCommand>> all() const;
  void tend_soon();
  void tend_until(const std::stop_token& stop);

  Link& link_;
  mutable Mutex mutex_;  // taken after a command's own
  // A command stays until the agent has confirmed its release. An event with any other id is a
  // protocol violation.
  std::map<uint64_t, std::shared_ptr<RemoteCommand>> commands_ GUARDED_BY(mutex_);
  std::optional<Error> shutdown_error_ GUARDED_BY(mutex_);
  bool tending_due_ GUARDED_BY(mutex_) = false;
  std::condition_variable tending_asked_;
  // Sends what had to wait for a connection, and gives up what waits too long. It is started when
  // it is first needed.
  std::jthread tender_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
