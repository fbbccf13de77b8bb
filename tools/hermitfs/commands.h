#pragma once

#include <memory>

#include "command.h"

namespace hermitfs {

// Each in the file of its name
std::unique_ptr<Command> make_mount_command();
std::unique_ptr<Command> make_exec_command();
std::unique_ptr<Command> make_status_command();
std::unique_ptr<Command> make_unmount_command();

// sync_commands.cpp
std::unique_ptr<Command> make_sync_command();
std::unique_ptr<Command> make_pull_command();
std::unique_ptr<Command> make_undo_command();

// sandbox_commands.cpp

}  // namespace hermitfs
