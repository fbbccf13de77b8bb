#pragma once

// Between the host and the first process of a local sandbox (agent/sandbox_init.h). Each message is
// one byte, sent with send_descriptors(). The process may be of an earlier release, so a value
// never changes.

namespace hermitfs {

// The argument with which the agent's program is that process. The agent's state folder follows.
inline constexpr const char* kInitFlag = "--init";
// Its connection to the host process that started it.
inline constexpr int kInitFirstHost = 3;

// To the host, on each new connection. The sandbox lives while that stays open.
inline constexpr char kInitGreeting = '!';
// Starts an agent on the socket that comes with it. The agent is killed when that closes.
inline constexpr char kInitStartAgent = 'a';
// From now on the sandbox also lives while a job runs in it. Later mounts join it through the
// listening socket that comes with this, whose file is out of the sandbox's sight.
inline constexpr char kInitKeepJobs = 'j';
// Ends the sandbox. The connection closes once all its processes are gone.
inline constexpr char kInitEnd = 'q';

}  // namespace hermitfs
