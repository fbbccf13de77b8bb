#pragma once

#include <memory>
#include <string>

#include "exec/terminal.h"
#include "transport/ssh_session.h"

namespace hermitfs {

// Prepares to run `spec`, whose folder is below `root`, on a PTY channel of its own.
Result<std::unique_ptr<Terminal>> open_ssh_terminal(const std::shared_ptr<SshSession>& session,
                                                    const std::string& root,
                                                    const CommandSpec& spec);

}  // namespace hermitfs
