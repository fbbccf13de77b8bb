#pragma once

#include <memory>

#include "command.h"

namespace hermitfs {

// Each in the file of its name
std::unique_ptr<Command> make_mount_command();
std::unique_ptr<Command> make_exec_command();
std::unique_ptr<Command> make_forward_command();
std::unique_ptr<Command> make_status_command();
std::unique_ptr<Command> make_unmount_command();

// job_commands.cpp
std::unique_ptr<Command> make_jobs_command();
std::unique_ptr<Command> make_attach_command();
std::unique_ptr<Command> make_kill_command();

// sync_commands.cpp
std::unique_ptr<Command> make_sync_command();
std::unique_ptr<Command> make_pull_command();
std::unique_ptr<Command> make_push_command();
std::unique_ptr<Command> make_undo_command();
std::unique_ptr<Command> make_redo_command();

// review_commands.cpp
std::unique_ptr<Command> make_log_command();
std::unique_ptr<Command> make_diff_command();

// list_commands.cpp, removal_commands.cpp and doctor_command.cpp
std::unique_ptr<Command> make_list_command();
std::unique_ptr<Command> make_explain_command();
std::unique_ptr<Command> make_recreate_command();
std::unique_ptr<Command> make_prune_command();
std::unique_ptr<Command> make_doctor_command();

}  // namespace hermitfs
