#include "agent/command_process.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <termios.h>

#include <csignal>
#include <cstdlib>
#include <map>

#include "agent/process_group.h"
#include "base/io.h"
#include "base/process.h"

namespace hermitfs {
namespace {

using Stdio = std::array<UniqueFd, 3>;

Result<UniqueFd> duplicate_fd(const UniqueFd& fd) {
  return own_fd(::fcntl(fd.get(), F_DUPFD_CLOEXEC, 3), "dup");
}

Result<Stdio> connect_pipes(CommandProcess::Streams& streams) {
  auto [stdin_read, stdin_write] = TRY(Pipe::open());
  auto [stdout_read, stdout_write] = TRY(Pipe::open());
  auto [stderr_read, stderr_write] = TRY(Pipe::open());
  streams = {std::move(stdin_write), {std::move(stdout_read), std::move(stderr_read)}};
  return Stdio{std::move(stdin_read), std::move(stdout_write), std::move(stderr_write)};
}

Result<Stdio> connect_terminal(TerminalSize size, CommandProcess::Streams& streams) {
  constexpr int kFlags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  constexpr std::string_view kWhat = "no terminal in the sandbox";
  UniqueFd master(::posix_openpt(kFlags));
  std::array<char, 64> name{};
  if (!master || ::unlockpt(master.get()) != 0 ||
      ::ptsname_r(master.get(), name.data(), name.size()) != 0)
    return os_error(kWhat);
  UniqueFd slave = TRY(own_fd(::open(name.data(), kFlags), kWhat));
  TRY(set_terminal_size(master.get(), size));
  // So that erasing takes back a character, not a byte.
  if (termios modes{}; ::tcgetattr(slave.get(), &modes) == 0) {
    modes.c_iflag |= IUTF8;
    ::tcsetattr(slave.get(), TCSANOW, &modes);
  }
  streams.input = TRY(duplicate_fd(master));
  streams.outputs[0] = std::move(master);
  UniqueFd out = TRY(duplicate_fd(slave));
  UniqueFd err = TRY(duplicate_fd(slave));
  return Stdio{std::move(slave), std::move(out), std::move(err)};
}

std::vector<std::string> command_environment(const CommandSpec& spec, const std::string& folder) {
  std::map<std::string, std::string> by_name;
  const auto set = [&](const std::string& entry) {
    by_name[entry.substr(0, entry.find('='))] = entry;
  };
  for (const std::string& entry : current_environment()) set(entry);
  set("PWD=" + folder);
  for (const std::string& entry : spec.environment) set(entry);
  std::vector<std::string> entries;
  entries.reserve(by_name.size());
  for (auto& [name, entry] : by_name) entries.push_back(std::move(entry));
  return entries;
}

void restore_default_signals() {
  // Not through glibc, which refuses to reset two signals that its posix_spawn() leaves ignored.
  const struct sigaction all_zero {};
  for (int number = 1; number < NSIG; ++number)
    ::syscall(SYS_rt_sigaction, number, &all_zero, nullptr, NSIG / 8);
  sigset_t none;
  ::sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
}

// It returns only on failure.
void exec_in_child(const CommandProcess::WorkingContext& context, const Stdio& stdio, bool terminal,
                   const Pipe& lifeline, char** argv, char** environment) {
  lifeline.signal_on_close(-::setsid(), SIGKILL);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::fchdir(context.folder) != 0) return;
  for (int target = 0; target < 3; ++target)
    if (::dup2(stdio[target].get(), target) < 0) return;
  if (terminal && ::ioctl(STDIN_FILENO, TIOCSCTTY, 0) != 0) return;
  restore_default_signals();
  restore_open_file_limit();
  environ = environment;  // the program is looked up in the command's own PATH
  ::execvp(argv[0] == kAgentCommand ? "/proc/self/exe" : argv[0], argv);
}

int reap_command(pid_t pid) {
  int raw = 0;
  if (TEMP_FAILURE_RETRY(::waitpid(pid, &raw, 0)) < 0) return kCommandFailed;
  return exit_status_of(raw);
}

}  // namespace

Result<std::unique_ptr<CommandProcess>> CommandProcess::start(const CommandSpec& spec,
                                                              const WorkingContext& context,
                                                              Streams& streams) {
  if (spec.argv.empty()) return Error{EINVAL, "the command is empty"};
  const std::vector<std::string> environment = command_environment(spec, context.folder_path);
  std::vector<char*> argv = c_string_list(spec.argv);
  std::vector<char*> envp = c_string_list(environment);
  const Stdio stdio =
      TRY(spec.terminal ? connect_terminal(*spec.terminal, streams) : connect_pipes(streams));
  std::unique_ptr<CommandProcess> process(new CommandProcess);
  process->lifeline_ = TRY(Pipe::open());
  Pipe report = TRY(Pipe::open());

  process->pid_ = ::fork();
  TRY(check_call(process->pid_, "fork"));
  if (process->pid_ == 0) {
    exec_in_child(context, stdio, spec.terminal.has_value(), process->lifeline_, argv.data(),
                  envp.data());
    const int failure = errno;
    ::_exit(::write(report.write.get(), &failure, sizeof failure) < 0 ? kCommandFailed : 1);
  }

  report.write = {};
  if (int failure = 0;
      TEMP_FAILURE_RETRY(::read(report.read.get(), &failure, sizeof failure)) > 0) {
    process->release();
    return failure == ENOENT ? Error{ENOENT, spec.argv[0] + ": command not found in the sandbox"}
                             : Error{ENOEXEC, os_error(spec.argv[0], failure).message};
  }
  set_nonblocking(streams.input.get());
  for (const UniqueFd& output : streams.outputs)
    if (output) set_nonblocking(output.get());
  return process;
}

bool CommandProcess::has_exited() const {
  siginfo_t info{};
  return ::waitid(P_PID, pid_, &info, WEXITED | WNOWAIT | WNOHANG) != 0 || info.si_pid != 0;
}

bool CommandProcess::group_lives() const { return has_live_member(pid_); }

void CommandProcess::signal_group(int number) const { signal_process_group(pid_, number); }

int CommandProcess::release() {
  lifeline_.disarm();
  return reap_command(std::exchange(pid_, 0));
}

Status set_terminal_size(int terminal, TerminalSize size) {
  const winsize window{.ws_row = size.rows, .ws_col = size.columns};
  return check_call(::ioctl(terminal, TIOCSWINSZ, &window), "the terminal's size");
}

}  // namespace hermitfs
