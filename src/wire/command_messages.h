#pragma once

// The command service. Each command has a supervisor in the sandbox, which outlives the agent and
// the connection. The host *follows* a command under an id of its own choice, and follows it again
// on each new connection. Output is addressed by offset and requests by serial number, so nothing
// is lost or repeated. A *job* is a command that goes on while nobody follows it.
//
// Every request is answered on receipt: each stream is paced by its follower's own credit, so a
// reader that stalls holds up nothing else.
//
// The agent passes these messages on to the supervisor, which may be of an earlier release. So a
// method keeps its number, and new members go at the end.

#include <vector>

#include "base/clock.h"
#include "base/rel_path.h"
#include "wire/protocol.h"

namespace hermitfs {

// The status of a command that hermitfs failed to run, or to see to its end.
inline constexpr int kCommandFailed = 125;

// How long output is awaited after the exit, when some child of the command keeps it open.
inline constexpr auto kOutputGrace = 500ms;
// Between SIGTERM and SIGKILL, for a command that was abandoned.
inline constexpr auto kTimeToCleanUp = 1s;

enum class OutputStream : uint8_t { kStdout, kStderr };

struct TerminalSize {
  uint16_t rows = 24;
  uint16_t columns = 80;
  HERMITFS_FIELDS(rows, columns)
};

struct CommandSpec {
  std::vector<std::string> argv;
  std::vector<std::string> environment;  // NAME=VALUE, over the agent's own; the last one wins
  RelPath folder;
  std::optional<TerminalSize> terminal;  // with one, all output is on kStdout
  bool has_input = true;                 // otherwise its input is at the end from the start
  HERMITFS_FIELDS(argv, environment, folder, terminal, has_input)
};

// A piece of output costs this much credit on top of its size, so that tiny ones are bounded too.
inline constexpr size_t kOutputPieceCost = 64;

// Random, and never 0.
using JobId = uint32_t;

struct JobInfo {
  enum class State : uint8_t {
    kRunning,
    kExited,
    kLost,  // its supervisor is gone and left no status, as after a restart of the sandbox
  };
  JobId id = 0;
  std::vector<std::string> command;  // cut short if it is long
  RelPath folder;
  bool terminal = false;
  State state = State::kRunning;
  uint8_t status = 0;      // for kExited
  int64_t started_ns = 0;  // by the sandbox's clock
  int64_t ended_ns = 0;    // for kExited
  HERMITFS_FIELDS(id, command, folder, terminal, state, status, started_ns, ended_ns)
};

namespace msg {

template <Method kNumber>
struct CommandRequest : ConnectionRequest<kCommandMethods + kNumber> {
  uint64_t id = 0;  // of the follower; random, and never 0
};

// CommandEnded always follows, unless ReleaseCommand or the connection's end comes first.
struct FollowCommand : CommandRequest<1> {
  JobId job = 0;  // 0 for the command that was started under `id`
  bool wants_output = false;
  uint64_t output_offset = 0;  // how much the host has, of both streams together
  uint64_t output_credit = 0;
  // The connection that carried StartCommand, if the host has not heard that it arrived; else 0.
  uint64_t unconfirmed_start = 0;
  HERMITFS_FIELDS(id, job, wants_output, output_offset, output_credit, unconfirmed_start)
};

// The command starts once every earlier request has taken effect, and is followed from then on.
struct StartCommand : ConnectionRequest<kCommandMethods + 2> {
  FollowCommand follow;
  CommandSpec spec;
  // In place of `spec`: a process that waits on a terminal of the provider's. It is only signalled
  // and ended.
  int adopted_pid = 0;
  uint64_t grace_ms = 0;  // it is ended after this long without the host, unless it is a job
  HERMITFS_FIELDS(follow, spec, adopted_pid, grace_ms)
};

// The supervisor applies each serial number once, in order, so the host may send one again.
struct ControlCommand : CommandRequest<3> {
  enum class Action : uint8_t {
    kInput,        // `data`, which is empty for the end
    kSignal,       // `number`, to the command's process group
    kResize,       // to `size`
    kCloseOutput,  // the reader of stream `number` has left, so the command's next write fails
    kTerminate,    // SIGTERM, and SIGKILL soon after; this follower gets no more output
    kNoteExit,     // an adopted process has exited; CommandEnded follows, with no status
  };
  uint64_t serial = 0;  // from 1, for each follower
  Action action{};
  std::string data;
  int number = 0;
  TerminalSize size;
  HERMITFS_FIELDS(id, serial, action, data, number, size)
};

struct GrantOutput : CommandRequest<4> {
  uint64_t received = 0;  // the offset before which no output is needed again
  uint64_t credit = 0;
  HERMITFS_FIELDS(id, received, credit)
};

// The follower leaves, and gets no event after the reply. A job goes on. Any other command is
// ended, if need be, and forgotten.
struct ReleaseCommand : CommandRequest<5> {
  HERMITFS_FIELDS(id)
};

// Those of this workspace, whichever mount started them. The oldest comes first.
struct ListJobs : Request<kCommandMethods + 6, Delivery::kRepeatable, std::vector<JobInfo>> {};

// The first one on a connection also says that the command was started.
struct CommandProgress {
  static constexpr Method kMethod = kCommandMethods + 7;
  uint64_t id = 0;
  uint64_t serial = 0;       // of the last ControlCommand that was applied
  uint64_t input_taken = 0;  // all of this follower's input that was written to the command
  HERMITFS_FIELDS(id, serial, input_taken)
};

struct CommandOutput {
  static constexpr Method kMethod = kCommandMethods + 8;
  uint64_t id = 0;
  uint64_t offset = 0;  // only a job's skips ahead, past what is no longer kept
  OutputStream stream{};
  std::string data;
  HERMITFS_FIELDS(id, offset, stream, data)
};

// It comes after all the command's output, and after the events for all that it changed.
struct CommandEnded {
  static constexpr Method kMethod = kCommandMethods + 9;
  enum class Outcome : uint8_t {
    kExited,        // with `status`; `problem` says why, if it never started
    kLost,          // it is gone and left no status
    kFailed,        // `problem` says why it was cut off, or cannot be followed
    kNeverArrived,  // no agent got the unconfirmed StartCommand, so it may be sent again
  };
  uint64_t id = 0;
  Outcome outcome{};
  uint8_t status = 0;  // as a shell gives it: 128 + the number of a fatal signal
  std::string problem;
  uint64_t output_size = 0;  // all that it wrote, kept or not
  HERMITFS_FIELDS(id, outcome, status, problem, output_size)
};

}  // namespace msg

// Eight hexadecimal digits.
inline std::string format_job_id(JobId id) {
  std::string digits;
  for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[(id >> shift) & 15];
  return digits;
}

}  // namespace hermitfs
