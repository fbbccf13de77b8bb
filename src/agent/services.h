#pragma once

// The parts of the agent, for Agent::add().

#include <memory>

#include "agent/agent.h"

namespace hermitfs {

// Runs the host's commands. They outlive the agent. Add it before any thread is started.
std::unique_ptr<Service> make_command_service(Agent& agent);

// The sandbox's side of RemoteTree. Until its first request it watches and sends nothing.
std::unique_ptr<Service> make_file_service(Agent& agent);

// Connects the host's forwarded connections to ports on the sandbox's loopback.
std::unique_ptr<Service> make_forward_service(Agent& agent);

// Makes the workspace's git repository, reports its refs, and runs the host's scripts on it.
std::unique_ptr<Service> make_git_service(Agent& agent);

// Sends how the workspace differs from a manifest, as fast as the host asks for it.
std::unique_ptr<Service> make_rescue_service(Agent& agent);

// Receives the seed. All of its work is done on one thread, in the order of the requests.
std::unique_ptr<Service> make_seed_service(Agent& agent);

// The sandbox's side of mirror mode and of the history: a sync::Replica, on a thread of its own.
std::unique_ptr<Service> make_sync_service(Agent& agent);

}  // namespace hermitfs
