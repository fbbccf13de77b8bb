#pragma once

#include <sys/types.h>

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// NAME=VALUE entries.
using Environment = std::vector<std::string>;
Environment current_environment();
// Empty if it is not set.
std::string environment_variable(const char* name);

// A program to start. No shell reads any of this.
struct Program {
  std::vector<std::string> argv;           // argv[0] is looked up in our own PATH
  std::optional<Environment> environment;  // this process's if absent
  std::string folder;                      // the working directory; this process's if empty
  // Lets it ask the user through /dev/tty. Otherwise it gets a session of its own, with no
  // terminal. Either way the terminal's signals do not reach it: ending it is our job.
  bool may_prompt = false;
};

// A child process. It outlives the thread that started it, but not this object.
class Process {
 public:
  // The child's descriptor n is `descriptors[n]`, or /dev/null for -1. It inherits no other.
  static Result<Process> start(const Program& program, const std::vector<int>& descriptors);
  Process(Process&& other) noexcept;
  Process& operator=(Process&&) = delete;
  // Asks a running child to end, and kills it after half a second.
  ~Process();

  // The exit status, or 128 + the signal; nothing if it is still running after `timeout`.
  std::optional<int> wait(Clock::duration timeout);
  // Signals the child, and its whole process group if it leads one.
  void signal(int number) const;

  // Lets the child outlive this object. Returns its number, for whoever reaps it.
  pid_t detach();

  pid_t pid() const { return pid_; }

 private:
  Process(pid_t pid, bool leads_group) : pid_(pid), leads_group_(leads_group) {}

  pid_t pid_;
  bool leads_group_;
  std::optional<int> status_;
};

// A wait(2) status as a shell gives it: the exit status, or 128 + the signal.
int exit_status_of(int wait_status);

struct Pipe {
  static Result<Pipe> open();

  // Has the kernel send `signal` to `target` (a pid, or a negated process group) when this pipe
  // closes, and so when the process that holds it dies, even by SIGKILL. Both ends are armed, since
  // whichever closes first raises the signal on the other. It is safe after fork().
  void signal_on_close(pid_t target, int signal) const;
  // Cancels signal_on_close().
  void disarm() const;

  UniqueFd read;
  UniqueFd write;
};

// Blocks these signals for good, and returns a non-blocking descriptor that receives them.
Result<UniqueFd> open_signal_fd(const std::vector<int>& numbers);
// The number of the next signal on such a descriptor, or 0.
int take_signal(int signal_fd);

struct RunOptions {
  Clock::duration timeout = 60s;
  size_t keep = 64 << 10;  // bytes of stdout, and of stderr; the rest is read and dropped
  std::stop_token stop;
  // A flocked descriptor for the child to inherit, so that the lock outlasts us if we are killed.
  int inherited_lock = -1;
  int input = -1;   // for its stdin, in place of /dev/null
  int output = -1;  // for its stdout, in place of the result
};

struct ProgramResult {
  int status = 0;
  std::string out;
  std::string err;
};

// Runs a program to its end. The errors are ENOENT and the like if it cannot start,
// ETIMEDOUT, and EINTR after a stop or an interruption (see InterruptScope).
Result<ProgramResult> run_program(const Program& program, const RunOptions& options = {});

// The absolute path of an executable file, as the shell would find it.
std::optional<std::string> find_program(const std::string& name);

// The running binary, after realpath.
Result<std::string> own_path();

// A null-terminated array for execve(2). Its pointers lead into `strings`.
std::vector<char*> c_string_list(const std::vector<std::string>& strings);

}  // namespace hermitfs
