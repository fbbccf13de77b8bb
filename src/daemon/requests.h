#pragma once

// What `exec`, `status` and `unmount` say over the control socket.

#include "daemon/control.h"
#include "wire/command_messages.h"

namespace hermitfs::ctl {

struct ExitStatus {
  int status = 0;
  HERMITFS_FIELDS(status)
};

// Until the reply, the caller may send the next four messages, and is sent the three after them. A
// caller that leaves has its command ended.
struct Exec {
  static constexpr std::string_view kName = "exec";
  using Reply = ExitStatus;
  CommandSpec spec;
  HERMITFS_FIELDS(spec)
};

// Within kFirstInputCredit and what InputCredit adds to it.
struct Input {
  static constexpr std::string_view kName = "input";
  std::string data;  // empty for the end
  HERMITFS_FIELDS(data)
};

struct Signal {
  static constexpr std::string_view kName = "signal";
  int number = 0;
  HERMITFS_FIELDS(number)
};

struct Resize {
  static constexpr std::string_view kName = "resize";
  TerminalSize size;
  HERMITFS_FIELDS(size)
};

struct CloseOutput {
  static constexpr std::string_view kName = "close-output";
  OutputStream stream{};
  HERMITFS_FIELDS(stream)
};

struct Output {
  static constexpr std::string_view kName = "output";
  OutputStream stream{};
  std::string data;
  HERMITFS_FIELDS(stream, data)
};

struct InputCredit {
  static constexpr std::string_view kName = "input-credit";
  uint64_t bytes = 0;
  HERMITFS_FIELDS(bytes)
};

// One for each Signal that reached the sandbox while the command ran.
struct SignalDelivered {
  static constexpr std::string_view kName = "signal-delivered";
};

struct StatusReport {
  std::string json;
  HERMITFS_FIELDS(json)
};

struct Describe {
  static constexpr std::string_view kName = "status";
  using Reply = StatusReport;
};

// Answered when the mount has ended and its last work is done. The daemon says nothing before the
// kernel has let go of the mount, and something at once when it has.
struct AwaitEnd {
  static constexpr std::string_view kName = "await-end";
  using Reply = ExitStatus;
};

}  // namespace hermitfs::ctl
