#include "background.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "base/io.h"
#include "base/process.h"
#include "command.h"
#include "console.h"
#include "daemon/log.h"

namespace hermitfs {
namespace {

volatile pid_t starting_daemon = 0;

int await_daemon(pid_t daemon, int released) {
  starting_daemon = daemon;
  for (const int number : {SIGINT, SIGTERM})
    std::signal(number, [](int caught) { ::kill(starting_daemon, caught); });
  if (char byte = 0; TEMP_FAILURE_RETRY(::read(released, &byte, 1)) == 1) return 0;
  int raw = 0;
  if (TEMP_FAILURE_RETRY(::waitpid(daemon, &raw, 0)) == daemon && WIFEXITED(raw))
    return WEXITSTATUS(raw);
  print_error("the daemon was killed before the mount was ready");
  return kExitFailure;
}

}  // namespace

Result<Background> Background::enter() {
  Pipe pipe = TRY(Pipe::open());
  const pid_t child = ::fork();
  TRY(check_call(child, "fork"));
  if (child > 0) {
    pipe.write = {};
    std::_Exit(await_daemon(child, pipe.read.get()));
  }
  // If the parent is killed before the mount is ready, no mount must appear later.
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  return Background(std::move(pipe.write));
}

Status Background::release(const std::string& log_path) {
  ::prctl(PR_SET_PDEATHSIG, 0);
  ::setsid();
  TRY(redirect_standard_streams(log_path));
  return write_all(std::exchange(parent_, {}).get(), "!");
}

}  // namespace hermitfs
