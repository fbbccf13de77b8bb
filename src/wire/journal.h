#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "base/result.h"
#include "base/unique_fd.h"
#include "wire/protocol.h"

namespace hermitfs {

// What the successive agents of one mount share: which of them is in charge, and how the latest
// Delivery::kOnce requests ended. It outlives a killed agent but not a restart of the machine, so
// it is never synced. A change holds a shared flock on it, and a takeover an exclusive one.
class Journal {
 public:
  // What can be seen of a request that an agent was killed in the middle of.
  enum class Trace { kNotApplied, kApplied, kUnclear };

  // Returns once no earlier agent can change anything again.
  static Result<std::unique_ptr<Journal>> take_over(const std::string& folder,
                                                    const msg::Hello& hello);

  // ESTALE, without running `change`, once a newer agent has taken over. Any thread.
  Status fenced(const std::function<Status()>& change);

  // Runs `apply`, fenced, unless an earlier agent did. True if it ran now; the same error as then
  // if it had failed; EIO if that cannot be known.
  Result<bool> once(uint64_t serial, const std::function<Status()>& apply,
                    const std::function<Trace()>& probe);

  // Whether the files beside this one have seen all that the agent of that connection did. They
  // have not after a restart of the machine, or once forget_connections() was called since.
  bool remembers(uint64_t connection) const;
  void forget_connections();

  // Deletes the file. Call it once the host has had every reply.
  void remove();

 private:
  struct Header;
  struct Slot;

  Journal() = default;
  Header read_header() const;
  Result<bool> was_applied(uint64_t serial, const std::function<Trace()>& probe) const;
  void record(const Slot& slot);

  std::string path_;
  UniqueFd fd_;
  msg::Hello hello_;
  bool on_disk_ = false;  // false on a disk too full even for the header
  Mutex mutex_;
  int lock_holders_ GUARDED_BY(mutex_) = 0;  // threads share one flock, which does not count
};

}  // namespace hermitfs
