#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/unique_fd.h"
#include "wire/deferred_messages.h"

namespace hermitfs {

// How the latest deferred changes from one journal of the host's have ended. Unlike the Journal it
// outlives the mount, so that the next one can send them all again. It is never synced, and what
// it held before a restart of the machine does not count.
class ChangeLedger {
 public:
  // `resumed`: an agent was killed in the middle of this change.
  using Apply = std::function<msg::DeferredOutcome(bool resumed)>;

  static Result<ChangeLedger> open(const std::string& folder, const std::string& journal);

  const std::string& journal() const { return journal_; }
  // Runs `apply`, unless some agent has, and then gives the outcome of that time.
  Result<msg::DeferredOutcome> once(uint64_t serial, const Apply& apply);
  // From within `apply`. Nothing unless that change is known to have been made.
  std::optional<msg::Seen> left_by(uint64_t serial) const;

 private:
  struct Slot;

  ChangeLedger() = default;
  Slot read_slot(uint64_t serial) const;
  Status write_slot(const Slot& slot);
  Result<msg::DeferredOutcome> once_locked(uint64_t serial, const Apply& apply);

  std::string journal_;
  UniqueFd fd_;
  uint64_t boot_ = 0;
};

}  // namespace hermitfs
