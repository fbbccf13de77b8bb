#include "agent/change_ledger.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cctype>

#include "base/io.h"

namespace hermitfs {

struct ChangeLedger::Slot {
  static constexpr uint64_t kFormat = 1;
  static constexpr int32_t kStarted = -1;
  // A change can refer to one that is a whole window older than the oldest unanswered one.
  static constexpr uint64_t kCount = 2 * kMaxDeferred;

  uint64_t format = 0;
  uint64_t boot = 0;
  uint64_t serial = 0;
  int32_t refusal = 0;  // or kStarted
  uint32_t has_left = 0;
  msg::Seen left;

  static off_t offset(uint64_t serial) {
    return static_cast<off_t>(serial % kCount * sizeof(Slot));
  }
};

Result<ChangeLedger> ChangeLedger::open(const std::string& folder, const std::string& journal) {
  if (!std::ranges::all_of(journal, [](unsigned char c) { return std::isalnum(c) != 0; }))
    return Error{EINVAL, "a journal's name must be letters and digits"};
  // With this extension, Journal::take_over() removes it once it is abandoned.
  const std::string path = folder + "/" + journal + "-deferred.journal";
  ChangeLedger ledger;
  ledger.journal_ = journal;
  ledger.fd_ =
      TRY(own_fd(::open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600), path));
  ledger.boot_ = Digest::of(read_boot_id().value_or("")).low;
  // So that changes are still recorded once the disk is full.
  ::fallocate(ledger.fd_.get(), 0, 0, static_cast<off_t>(Slot::kCount * sizeof(Slot)));
  return ledger;
}

ChangeLedger::Slot ChangeLedger::read_slot(uint64_t serial) const {
  Slot slot;
  const bool whole = ::pread(fd_.get(), &slot, sizeof slot, Slot::offset(serial)) == sizeof slot;
  return whole && slot.format == Slot::kFormat && slot.boot == boot_ ? slot : Slot{};
}

Status ChangeLedger::write_slot(const Slot& slot) {
  return write_at(fd_.get(), Slot::offset(slot.serial),
                  {reinterpret_cast<const char*>(&slot), sizeof slot});
}

// The lock is for the agent of a killed mount, which may still be at the same changes.
Result<msg::DeferredOutcome> ChangeLedger::once(uint64_t serial, const Apply& apply) {
  TRY(check_call(TEMP_FAILURE_RETRY(::flock(fd_.get(), LOCK_EX)), "flock"));
  Result<msg::DeferredOutcome> outcome = once_locked(serial, apply);
  ::flock(fd_.get(), LOCK_UN);
  return outcome;
}

Result<msg::DeferredOutcome> ChangeLedger::once_locked(uint64_t serial, const Apply& apply) {
  const Slot earlier = read_slot(serial);
  // The host sends so much later a change only once it has had this one's answer.
  if (earlier.serial > serial) return msg::DeferredOutcome{};
  if (earlier.serial == serial && earlier.refusal != Slot::kStarted)
    return msg::DeferredOutcome{earlier.refusal,
                                earlier.has_left != 0 ? std::optional(earlier.left) : std::nullopt};

  Slot slot{Slot::kFormat, boot_, serial, Slot::kStarted};
  TRY(write_slot(slot));
  msg::DeferredOutcome outcome = apply(earlier.serial == serial);
  slot.refusal = outcome.refusal;
  slot.has_left = outcome.left ? 1 : 0;
  slot.left = outcome.left.value_or(msg::Seen{});
  std::ignore = write_slot(slot);  // it then counts as one that an agent was killed in
  return outcome;
}

std::optional<msg::Seen> ChangeLedger::left_by(uint64_t serial) const {
  const Slot slot = read_slot(serial);
  return slot.serial == serial && slot.refusal == 0 ? std::optional(slot.left) : std::nullopt;
}

}  // namespace hermitfs
