#include "wire/journal.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>

#include "base/digest.h"
#include "base/io.h"
#include "tree/tree_walk.h"

namespace hermitfs {

struct Journal::Header {
  static constexpr uint64_t kFormat = 2;
  uint64_t format = 0;
  uint64_t boot = 0;
  uint64_t incarnation = 0;
  uint64_t connection = 0;
  uint64_t first_serial = 0;      // nothing is known of those before it
  uint64_t first_connection = 0;  // likewise
};

struct Journal::Slot {
  static constexpr int64_t kStarted = -1;
  uint64_t serial = 0;
  int64_t outcome = 0;  // an errno, 0, or kStarted

  static off_t offset(uint64_t serial) {
    return static_cast<off_t>(sizeof(Header) + serial % kMaxUnanswered * sizeof(Slot));
  }
};

namespace {

template <class T>
bool put_struct(const UniqueFd& fd, off_t offset, const T& value) {
  return ::pwrite(fd.get(), &value, sizeof value, offset) == sizeof value;
}

template <class T>
T get_struct(const UniqueFd& fd, off_t offset) {
  T value;
  return ::pread(fd.get(), &value, sizeof value, offset) == sizeof value ? value : T{};
}

uint64_t boot_identity() {
  const auto id = read_boot_id();
  return id ? Digest::of(*id).low : 0;
}

// A mount that ends without a Goodbye leaves its journal behind. Every agent writes to its own when
// it starts, so one that is a year old is abandoned.
void remove_old_journals(const std::string& folder) {
  namespace fs = std::filesystem;
  const auto cutoff = fs::file_time_type::clock::now() - std::chrono::days(365);
  std::error_code ignored;
  for (const fs::path& path : list_folder(folder))
    if (path.extension() == ".journal" && fs::last_write_time(path, ignored) < cutoff)
      fs::remove(path, ignored);
}

Error superseded() { return {ESTALE, "a newer agent has taken over this mount"}; }

}  // namespace

Result<std::unique_ptr<Journal>> Journal::take_over(const std::string& folder,
                                                    const msg::Hello& hello) {
  if (!std::ranges::all_of(hello.mount_key, [](unsigned char c) { return std::isalnum(c) != 0; }))
    return Error{EINVAL, "the mount's key must be letters and digits"};
  remove_old_journals(folder);
  std::unique_ptr<Journal> journal(new Journal);
  journal->hello_ = hello;
  journal->path_ = folder + "/" + hello.mount_key + ".journal";
  journal->fd_ =
      TRY(own_fd(::open(journal->path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600),
                 journal->path_));
  const int fd = journal->fd_.get();
  TRY(check_call(TEMP_FAILURE_RETRY(::flock(fd, LOCK_EX)), journal->path_));

  Header header = journal->read_header();
  const uint64_t boot = boot_identity();
  if (header.format != Header::kFormat || header.boot != boot ||
      header.incarnation != hello.incarnation) {
    header = {Header::kFormat, boot, hello.incarnation, 0, hello.last_serial + 1, hello.connection};
    std::ignore = ::ftruncate(fd, sizeof header);
    // So that requests are still recorded once the disk is full.
    ::fallocate(fd, 0, 0, Slot::offset(kMaxUnanswered - 1) + static_cast<off_t>(sizeof(Slot)));
  }
  if (header.connection > hello.connection) return superseded();
  header.connection = hello.connection;
  journal->on_disk_ = put_struct(journal->fd_, 0, header);
  ::flock(fd, LOCK_UN);
  return journal;
}

Journal::Header Journal::read_header() const { return get_struct<Header>(fd_, 0); }

Status Journal::fenced(const std::function<Status()>& change) {
  {
    const Lock lock(mutex_);
    if (lock_holders_++ == 0) TEMP_FAILURE_RETRY(::flock(fd_.get(), LOCK_SH));
  }
  const Header header = read_header();
  const bool in_charge =
      (header.incarnation == hello_.incarnation && header.connection == hello_.connection) ||
      (!on_disk_ && header.format == 0);
  Status status = in_charge ? change() : superseded();
  const Lock lock(mutex_);
  if (--lock_holders_ == 0) ::flock(fd_.get(), LOCK_UN);
  return status;
}

Result<bool> Journal::once(uint64_t serial, const std::function<Status()>& apply,
                           const std::function<Trace()>& probe) {
  bool ran = false;
  TRY(fenced([&]() -> Status {
    if (serial <= hello_.last_serial && TRY(was_applied(serial, probe))) return {};
    ran = true;
    record({serial, Slot::kStarted});
    Status status = apply();
    record({serial, status.code()});
    return status;
  }));
  return ran;
}

Result<bool> Journal::was_applied(uint64_t serial, const std::function<Trace()>& probe) const {
  const Error unknown{EIO, "the connection was lost, and the change may or may not have been made"};
  const auto slot = get_struct<Slot>(fd_, Slot::offset(serial));
  if (!on_disk_ || serial < read_header().first_serial || slot.serial > serial) return unknown;
  if (slot.serial < serial) return false;
  if (slot.outcome == 0) return true;
  if (slot.outcome != Slot::kStarted)
    return os_error("in the sandbox", static_cast<int>(slot.outcome));
  const Trace trace = probe();
  if (trace == Trace::kUnclear) return unknown;
  return trace == Trace::kApplied;
}

void Journal::record(const Slot& slot) {
  if (!on_disk_ || put_struct(fd_, Slot::offset(slot.serial), slot)) return;
  Header header = read_header();
  header.first_serial = slot.serial + 1;
  put_struct(fd_, 0, header);
}

bool Journal::remembers(uint64_t connection) const {
  return on_disk_ && connection >= read_header().first_connection;
}

void Journal::forget_connections() {
  Header header = read_header();
  header.first_connection = hello_.connection + 1;
  if (on_disk_) put_struct(fd_, 0, header);
}

void Journal::remove() {
  std::ignore = fenced([this] { return check_call(::unlink(path_.c_str()), path_); });
}

}  // namespace hermitfs
