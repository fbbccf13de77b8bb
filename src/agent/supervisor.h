#pragma once

// A supervisor is the process that owns one command. It has a session of its own, holds the
// command's pipes or terminal, and spools its output. So the command outlives the agent and the
// connection. Agents connect to it, and pass on the messages of wire/command_messages.h.

#include <optional>
#include <string>

#include "base/unique_fd.h"
#include "wire/command_messages.h"

namespace hermitfs {

// How often an agent that hears the host says so to the supervisors that it is connected to.
inline constexpr auto kHostAlivePeriod = 5s;

namespace msg {

// The first message to a new supervisor. FollowCommand comes next.
struct Supervise {
  static constexpr Method kMethod = kCommandMethods + 0x80;
  std::string record;  // CommandRecord::stem()
  // Without one, the command has ended, and the supervisor only serves what its record holds.
  std::optional<StartCommand> start;
  std::string folder_path;  // for $PWD
  HERMITFS_FIELDS(record, start, folder_path)
};

struct HostAlive {
  static constexpr Method kMethod = kCommandMethods + 0x81;
};

}  // namespace msg

struct SupervisorDescriptors {
  UniqueFd agent;
  UniqueFd folder;    // to start the command in
  UniqueFd listener;  // without one, the command ends with this agent
};

// The whole life of a supervisor. Call it in a process of its own that has only one thread.
void run_supervisor(SupervisorDescriptors descriptors);

// What the host is told of a command that is gone and left no status.
msg::CommandEnded lost_command();

}  // namespace hermitfs
