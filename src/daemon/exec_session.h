#pragma once

#include "daemon/mirror.h"
#include "daemon/requests.h"
#include "exec/commands.h"
#include "fs/mount.h"
#include "sandbox/sandbox.h"

namespace hermitfs {

// What an `exec` works with.
struct ExecContext {
  Sandbox& sandbox;
  Link& link;
  Commands& commands;
  Mount& mount;
  Mirror* mirror;  // null in remote mode
};

// Runs a command for `caller`, between the two barriers. All of it takes one round trip.
Result<ctl::ExitStatus> run_exec_session(const ExecContext& context, CommandSpec spec,
                                         ControlConnection& caller);

}  // namespace hermitfs
