#include "base/process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <ranges>
#include <thread>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// Copies numbered above every target, so that no dup2 in the child overwrites a later source.
Result<std::vector<UniqueFd>> duplicate_above_targets(const std::vector<int>& descriptors) {
  const UniqueFd null = TRY(own_fd(::open("/dev/null", O_RDWR | O_CLOEXEC), "/dev/null"));
  std::vector<UniqueFd> copies;
  for (const int fd : descriptors) {
    const int copy = ::fcntl(fd < 0 ? null.get() : fd, F_DUPFD_CLOEXEC, descriptors.size());
    copies.push_back(TRY(own_fd(copy, "dup")));
  }
  return copies;
}

void set_signals_and_session(posix_spawnattr_t& attributes, bool may_prompt) {
  sigset_t signals;
  ::sigfillset(&signals);
  ::posix_spawnattr_setsigdefault(&attributes, &signals);
  ::sigemptyset(&signals);
  if (may_prompt)
    for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTSTP}) ::sigaddset(&signals, number);
  ::posix_spawnattr_setsigmask(&attributes, &signals);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK |
                                              (may_prompt ? 0 : POSIX_SPAWN_SETSID));
}

// Appends what `stream` has ready to `kept`. At its end, the stream is left out of later polls.
void collect_output(pollfd& stream, std::string& kept, size_t keep) {
  if (stream.revents == 0) return;
  std::array<char, 16384> buffer;
  const ssize_t got = TEMP_FAILURE_RETRY(::read(stream.fd, buffer.data(), buffer.size()));
  if (got <= 0)
    stream.fd = -1;
  else
    kept.append(buffer.data(), std::min<size_t>(got, keep - kept.size()));
}

bool is_executable_file(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

}  // namespace

Environment current_environment() {
  Environment entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return entries;
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int exit_status_of(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

Result<Process> Process::start(const Program& program, const std::vector<int>& descriptors) {
  const std::vector<UniqueFd> copies = TRY(duplicate_above_targets(descriptors));
  const int count = static_cast<int>(copies.size());

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (int target = 0; target < count; ++target)
    ::posix_spawn_file_actions_adddup2(&actions, copies[target].get(), target);
  ::posix_spawn_file_actions_addclosefrom_np(&actions, count);
  if (!program.folder.empty())
    ::posix_spawn_file_actions_addchdir_np(&actions, program.folder.c_str());
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  set_signals_and_session(attributes, program.may_prompt);

  const std::vector<char*> argv = c_string_list(program.argv);
  std::vector<char*> environment;
  if (program.environment) environment = c_string_list(*program.environment);
  pid_t pid = 0;
  const int failure = ::posix_spawnp(&pid, argv[0], &actions, &attributes, argv.data(),
                                     program.environment ? environment.data() : environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) return os_error("cannot run " + printable(program.argv[0]), failure);
  return Process(pid, !program.may_prompt);
}

Process::Process(Process&& other) noexcept
    : pid_(other.pid_),
      leads_group_(other.leads_group_),
      status_(std::exchange(other.status_, 0)) {}

Process::~Process() {
  if (wait(0s)) return;
  signal(SIGTERM);
  if (wait(500ms)) return;
  signal(SIGKILL);
  wait(5s);
}

std::optional<int> Process::wait(Clock::duration timeout) {
  const Clock::time_point deadline = Clock::now() + timeout;
  for (Backoff pause(100us, 20ms); !status_;) {
    int raw = 0;
    const pid_t ended = ::waitpid(pid_, &raw, WNOHANG);
    if (ended < 0)
      status_ = 255;  // this process has forked since, and is no longer the child's parent
    else if (ended > 0)
      status_ = exit_status_of(raw);
    else if (Clock::now() < deadline)
      std::this_thread::sleep_for(pause.next());
    else
      break;
  }
  return status_;
}

// Until the child is reaped, its number cannot belong to another process.
void Process::signal(int number) const {
  if (!status_) ::kill(leads_group_ ? -pid_ : pid_, number);
}

pid_t Process::detach() {
  status_ = 0;
  return pid_;
}

Result<UniqueFd> open_signal_fd(const std::vector<int>& numbers) {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int number : numbers) ::sigaddset(&signals, number);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return own_fd(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd");
}

int take_signal(int signal_fd) {
  signalfd_siginfo info{};
  return ::read(signal_fd, &info, sizeof info) > 0 ? static_cast<int>(info.ssi_signo) : 0;
}

void Pipe::signal_on_close(pid_t target, int signal) const {
  for (const int end : {read.get(), write.get()}) {
    ::fcntl(end, F_SETOWN, target);
    ::fcntl(end, F_SETSIG, signal);
    ::fcntl(end, F_SETFL, O_ASYNC);
  }
}

void Pipe::disarm() const {
  for (const int end : {read.get(), write.get()}) ::fcntl(end, F_SETFL, 0);
}

Result<Pipe> Pipe::open() {
  std::array<int, 2> ends{};
  TRY(check_call(::pipe2(ends.data(), O_CLOEXEC), "pipe"));
  return Pipe{UniqueFd(ends[0]), UniqueFd(ends[1])};
}

Result<ProgramResult> run_program(const Program& program, const RunOptions& options) {
  Pipe out = TRY(Pipe::open());
  Pipe err = TRY(Pipe::open());
  Process child = TRY(
      Process::start(program, {options.input, options.output < 0 ? out.write.get() : options.output,
                               err.write.get(), options.inherited_lock}));
  out.write = {};
  err.write = {};

  const Clock::time_point deadline = Clock::now() + options.timeout;
  std::array<pollfd, 2> streams{{{out.read.get(), POLLIN, 0}, {err.read.get(), POLLIN, 0}}};
  ProgramResult result;
  for (;;) {
    // Wait for the child's exit and not for end of file: a grandchild may hold the pipes open.
    const bool closed = streams[0].fd < 0 && streams[1].fd < 0;
    const std::optional<int> status = child.wait(closed ? 50ms : 0ms);
    if (::poll(streams.data(), streams.size(), status || closed ? 0 : 50) > 0) {
      collect_output(streams[0], result.out, options.keep);
      collect_output(streams[1], result.err, options.keep);
    } else if (status) {
      result.status = *status;
      return result;
    }
    TRY(InterruptScope::check(options.stop));
    if (Clock::now() > deadline)
      return Error{ETIMEDOUT, printable(program.argv[0]) + " did not finish within " +
                                  std::to_string(options.timeout / 1s) + " s"};
  }
}

std::vector<char*> c_string_list(const std::vector<std::string>& strings) {
  std::vector<char*> list;
  list.reserve(strings.size() + 1);
  for (const std::string& text : strings) list.push_back(const_cast<char*>(text.c_str()));
  list.push_back(nullptr);
  return list;
}

std::optional<std::string> find_program(const std::string& name) {
  const char* search = std::getenv("PATH");
  const std::string_view folders = name.find('/') != std::string::npos ? "."
                                   : search != nullptr                 ? search
                                                                       : "/bin:/usr/bin";
  for (const auto part : std::views::split(folders, ':')) {
    const std::string_view folder(part.begin(), part.end());
    std::error_code ignored;
    const auto path = std::filesystem::absolute(std::filesystem::path(folder) / name, ignored);
    if (is_executable_file(path)) return path.lexically_normal().string();
  }
  return std::nullopt;
}

Result<std::string> own_path() {
  std::error_code failure;
  const auto path = std::filesystem::read_symlink("/proc/self/exe", failure);
  if (failure) return os_error("/proc/self/exe", failure.value());
  return path.string();
}

}  // namespace hermitfs
