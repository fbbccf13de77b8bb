#pragma once

// The source openclaw://. It is no backend of its own: it reads OpenClaw's configuration and
// chooses one of the others.

#include <functional>
#include <string>
#include <vector>

#include "base/process.h"
#include "sandbox/settings.h"

namespace hermitfs {

// Runs `openclaw` with these arguments.
using OpenClawCli = std::function<Result<ProgramResult>(const std::vector<std::string>&)>;
Result<ProgramResult> run_openclaw(const std::vector<std::string>& arguments);

// `rest` is what follows "openclaw://": AGENT[/SESSION], or the absolute path of a scope file that
// tools/openclaw-plugin wrote. Settings that flags gave are kept. Like OpenClaw, it makes the
// scope's folder on the host if that is missing. It also gives up our claim to an SSH folder that
// OpenClaw has since adopted.
Status apply_openclaw_source(Settings& settings, const std::string& rest,
                             const OpenClawCli& cli = run_openclaw);

}  // namespace hermitfs
