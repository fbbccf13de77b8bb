#pragma once

// The host's end of wire/init_messages.h: a running local sandbox.

#include <memory>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "base/process.h"
#include "transport/shell_handshake.h"

namespace hermitfs {

// The sandbox lives while any process has a session with it. After keep_for_jobs() it also lives
// while a job runs in it, and others can join it. `folder` is the sandbox's own on the host, and
// must be out of its sight.
class LocalSession {
 public:
  // Joins a sandbox that was kept under `key`, or else runs `program` to start one. If that fails,
  // the error is kShellClosed, with what the program printed.
  static Result<std::unique_ptr<LocalSession>> open(const std::string& folder,
                                                    const std::string& key, const Program& program,
                                                    const Deadline& deadline);
  // Ends whatever was kept under any key, and waits for that.
  static Status end_all(const std::string& folder);
  // If the sandbox ends with this session, it waits for that.
  ~LocalSession();

  bool serves(const std::string& key) const;
  // The agent has yet to print its marker.
  Result<std::unique_ptr<Channel>> start_agent() const;
  Status keep_for_jobs();

 private:
  LocalSession(std::string folder, std::string key)
      : folder_(std::move(folder)), key_(std::move(key)) {}
  Status join(UniqueFd socket, const Deadline& deadline);
  Status start(const Program& program, const Deadline& deadline);
  Status await_greeting(const Deadline& deadline) const;

  const std::string folder_;
  const std::string key_;
  UniqueFd socket_;
  std::optional<Process> process_;  // if this session started the sandbox

  Mutex mutex_;
  bool kept_ GUARDED_BY(mutex_) = false;
};

}  // namespace hermitfs
