#pragma once

// The messages of the control socket. A daemon outlives an upgrade of the program, so a `kName`
// never changes, and new members go at the end.

#include "wire/command_messages.h"
#include "wire/control_connection.h"

namespace hermitfs::ctl {

// Until the reply, the caller may send Input, Signal, Resize and CloseOutput, and receives Output,
// InputCredit, SignalDelivered and ConnectionChanged. If the caller leaves, its command is ended.
struct Exec {
  static constexpr std::string_view kName = "exec";
  using Reply = int;  // the exit status
  CommandSpec spec;
  std::optional<uint64_t> grace_ms;  // in place of the mount's
  HERMITFS_FIELDS(spec, grace_ms)
};

struct DetachResult {
  JobId job = 0;   // 0 if it could not start
  int status = 0;  // in that case, as for Exec
  HERMITFS_FIELDS(job, status)
};

// Answered once the job runs.
struct Detach {
  static constexpr std::string_view kName = "detach";
  using Reply = DetachResult;
  CommandSpec spec;
  HERMITFS_FIELDS(spec)
};

struct ListJobs {
  static constexpr std::string_view kName = "jobs";
  using Reply = std::vector<JobInfo>;
};

// As Exec, and the caller may receive OutputMissed too. If it leaves, the job goes on.
struct Attach {
  static constexpr std::string_view kName = "attach";
  using Reply = int;  // the exit status
  JobId job = 0;
  HERMITFS_FIELDS(job)
};

// Answered once the job has ended.
struct Kill {
  static constexpr std::string_view kName = "kill";
  using Reply = int;  // the exit status
  JobId job = 0;
  HERMITFS_FIELDS(job)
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

// The command waits for a connection to the sandbox, or has one again.
struct ConnectionChanged {
  static constexpr std::string_view kName = "connection-changed";
  bool lost = false;
  HERMITFS_FIELDS(lost)
};

// This much of a job's output is no longer kept.
struct OutputMissed {
  static constexpr std::string_view kName = "output-missed";
  uint64_t bytes = 0;
  HERMITFS_FIELDS(bytes)
};

struct SyncResult {
  // False after a new conflict, an unreadable file, a held change or a lost write: exit status 1.
  bool clean = true;
  std::string output;  // for stdout
  HERMITFS_FIELDS(clean, output)
};

struct Sync {
  static constexpr std::string_view kName = "sync";
  using Reply = SyncResult;
  bool accept_deletes = false;
  bool discard_refused = false;
  HERMITFS_FIELDS(accept_deletes, discard_refused)
};

struct Undo {
  static constexpr std::string_view kName = "undo";
  using Reply = SyncResult;
  std::optional<int64_t> step;
  std::optional<int64_t> to;
  bool redo = false;
  bool dry_run = false;
  std::vector<RelPath> paths;
  HERMITFS_FIELDS(step, to, redo, dry_run, paths)
};

struct Pull {
  static constexpr std::string_view kName = "pull";
  using Reply = SyncResult;
  std::string destination;  // resolved, and outside every mount; empty for the workspace
  bool dry_run = false;
  bool accept_deletes = false;
  std::optional<int64_t> at;
  std::vector<RelPath> paths;
  // Whether to name a path is to accept or fetch it, and an error if the sandbox never had it.
  bool accepts_paths = true;
  HERMITFS_FIELDS(destination, dry_run, accept_deletes, at, paths, accepts_paths)
};

struct Push {
  static constexpr std::string_view kName = "push";
  using Reply = SyncResult;
  bool dry_run = false;
  bool accept_deletes = false;
  std::vector<RelPath> paths;
  HERMITFS_FIELDS(dry_run, accept_deletes, paths)
};

// Asks where the history is. A daemon of 0.1.0 refuses it, and would ignore the later members of
// Undo and Pull.
struct FindHistory {
  static constexpr std::string_view kName = "find-history";
  using Reply = std::string;  // its folder, which need not exist
  // First closes the steps of what has changed so far, but waits only briefly for the sandbox.
  bool is_for_reading = false;
  HERMITFS_FIELDS(is_for_reading)
};

struct GetStatus {
  static constexpr std::string_view kName = "status";
  using Reply = std::string;  // JSON
};

// Answered when the daemon has done its last work. It sends a ProgressUpdate as soon as the kernel
// releases the mount and nothing before, which tells `unmount` whether the mount is still in use.
struct AwaitShutdown {
  static constexpr std::string_view kName = "await-end";
  using Reply = int;  // the exit status
};

}  // namespace hermitfs::ctl
