#pragma once

// The command service. A command lives and dies with one connection, so nothing here is ever sent
// twice. Every request is answered on receipt: each stream is paced by its command's own credit, so
// a reader that stalls holds up nothing else.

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
  HERMITFS_FIELDS(argv, environment, folder, terminal)
};

// A piece of output costs this much credit on top of its size, so that tiny ones are bounded too.
inline constexpr size_t kOutputPieceCost = 64;

namespace msg {

template <Method kNumber>
struct CommandRequest : ConnectionRequest<kCommandMethods + kNumber> {
  uint64_t id = 0;  // of the command; the host's choice
};

// The command starts once every earlier request has taken effect. CommandEnded always follows.
struct StartCommand : CommandRequest<1> {
  CommandSpec spec;
  uint64_t output_credit = 0;
  HERMITFS_FIELDS(id, spec, output_credit)
};

// The next six do nothing to a command that has ended.

struct CommandInput : CommandRequest<2> {
  std::string data;  // empty for the end
  HERMITFS_FIELDS(id, data)
};

struct GrantOutput : CommandRequest<3> {
  uint64_t credit = 0;
  HERMITFS_FIELDS(id, credit)
};

// The output's reader on the host has left, so the command's next write fails.
struct CloseOutput : CommandRequest<4> {
  OutputStream stream{};
  HERMITFS_FIELDS(id, stream)
};

// To the command's process group.
struct SignalCommand : CommandRequest<5> {
  int number = 0;
  HERMITFS_FIELDS(id, number)
};

struct ResizeTerminal : CommandRequest<6> {
  TerminalSize size;
  HERMITFS_FIELDS(id, size)
};

// Nobody waits for the command any more: SIGTERM, and SIGKILL soon after.
struct AbandonCommand : CommandRequest<7> {
  HERMITFS_FIELDS(id)
};

// In place of StartCommand, for a process that waits on a terminal of the provider's. It is
// answered once every earlier request has taken effect. SignalCommand and AbandonCommand then apply
// to it.
struct AdoptCommand : CommandRequest<11> {
  int pid = 0;
  HERMITFS_FIELDS(id, pid)
};

// The adopted command has exited. CommandEnded follows, with no status.
struct ReleaseCommand : CommandRequest<12> {
  HERMITFS_FIELDS(id)
};

struct CommandOutput {
  static constexpr Method kMethod = kCommandMethods + 8;
  uint64_t id = 0;
  OutputStream stream{};
  std::string data;
  HERMITFS_FIELDS(id, stream, data)
};

// The agent has written this much more input to the command, which frees as much credit.
struct InputTaken {
  static constexpr Method kMethod = kCommandMethods + 9;
  uint64_t id = 0;
  uint64_t bytes = 0;
  HERMITFS_FIELDS(id, bytes)
};

// It comes after all the command's output, and after the events for all that it changed.
struct CommandEnded {
  static constexpr Method kMethod = kCommandMethods + 10;
  uint64_t id = 0;
  uint8_t status = 0;   // as a shell gives it: 128 + the number of a fatal signal
  std::string problem;  // why it never started
  HERMITFS_FIELDS(id, status, problem)
};

}  // namespace msg
}  // namespace hermitfs
