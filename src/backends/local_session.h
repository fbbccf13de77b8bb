#pragma once

// The host's end of wire/init_messages.h: a running local sandbox.

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/process.h"
#include "transport/shell_handshake.h"

namespace hermitfs {

// The sandbox lives while any process has a session with it, and after keep_for_jobs() also while a
// job runs in it. `folder` is the sandbox's own on the host, and must be out of its sight.
class LocalSession {
 public:
  // Joins the sandbox that runs under `key`, or else runs `program` to start it. If that fails, the
  // error is kShellClosed, with what the program printed.
  static Result<std::unique_ptr<LocalSession>> open(const std::string& folder,
                                                    const std::string& key, const Program& program,
                                                    const Deadline& deadline);
  // Ends whatever runs under any key, and waits for that.
  static Status end_all(const std::string& folder);
  // If the sandbox ends with this session, it waits for that.
  ~LocalSession();

  bool serves(const std::string& key) const;
  // The agent has yet to print its marker.
  Result<std::unique_ptr<Channel>> start_agent() const;
  Status keep_for_jobs() const;

 private:
  explicit LocalSession(std::string key) : key_(std::move(key)) {}
  Status join(const std::string& path, const Deadline& deadline);
  Status start(const std::string& path, const Program& program, const Deadline& deadline);
  Status await_greeting(const Deadline& deadline) const;

  const std::string key_;
  UniqueFd socket_;
  std::optional<Process> process_;  // if this session started the sandbox
};

}  // namespace hermitfs
