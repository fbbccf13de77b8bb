// SshSession::open_terminal(): a command on a terminal that the SSH server makes.

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "base/crypto.h"
#include "base/text.h"
#include "transport/ssh_session.h"

namespace hermitfs {
namespace {

constexpr size_t kStatusDigits = 3;
constexpr auto kProbeTimeout = 15s;

// A signal that the SSH server or a profile ignores would stay ignored in the command, and no shell
// can undo that. The env of coreutils 8.31 or later can; with another, this expands to nothing.
constexpr std::string_view kWithDefaultSignals =
    "$(env --default-signal true 2>/dev/null && echo env --default-signal)";

// The script holds environment values, so it is typed in, unseen, and is in no argument list.
std::string script_reader(size_t size) {
  return fmt::format(R"({}; modes=$(stty -g); stty raw -echo; say "ready $$"; )"
                     R"(script=$(head -c {}); stty "$modes"; eval "$script")",
                     kDefineSay, size);
}

// Runs `script` under a shell that survives signals and prints the exit status, behind a marker,
// after the command's last output. SSH's own exit status will not do: OpenShell may delay it until
// every background process has ended, and reports any death by a signal as 1.
std::string status_reporter(const std::string& script, uint64_t nonce) {
  const std::string reporter =
      fmt::format(R"(trap : HUP INT QUIT TERM USR1 USR2; exec 3>&2 2>/dev/null; )"
                  R"((exec /bin/sh -c "$0" 2>&3 3>&-); status=$?; )"
                  R"(printf '\001%s%0{}d' {} $status; exit $status)",
                  kStatusDigits, nonce);
  return fmt::format("exec {} /bin/sh -c {} {}", kWithDefaultSignals, shell_quote(reporter),
                     shell_quote(script));
}

// In braces, so that a script which a lost link cut short is a syntax error, not another command.
std::string terminal_script(const std::string& root, const CommandSpec& spec) {
  std::string script = fmt::format("{{\nsay started\ncd -- {} || exit {}\n",
                                   shell_quote(root + "/" + spec.folder.str()), kCommandFailed);
  for (const std::string& entry : spec.environment)
    script += fmt::format("export {}\n", shell_quote(entry));
  script += "exec";
  for (const std::string& word : spec.argv) script += " " + shell_quote(word);
  return script + "\n}";
}

class SshTerminal final : public Terminal {
 public:
  SshTerminal(SshSession& session, std::unique_ptr<SshChannel> channel, int pid, std::string script,
              uint64_t nonce)
      : session_(session),
        channel_(std::move(channel)),
        pid_(pid),
        script_(std::move(script)),
        marker_(fmt::format("\001{}", nonce)) {}

  int pid() const override { return pid_; }

  Status start() override {
    ShellHandshake handshake(*channel_, {});
    TRY(handshake.send(script_));
    TRY(handshake.await("started"));
    return {};
  }

  int fd() const override { return channel_->read_fd(); }

  std::optional<std::string> read() override {
    std::array<char, 16384> screen;
    const ssize_t got = ::recv(fd(), screen.data(), screen.size(), 0);
    if (got > 0) return take_status(std::exchange(held_, {}).append(screen.data(), got));
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return "";
    if (!held_.empty()) return std::exchange(held_, {});
    if (!status_) status_ = channel_->exit_status();  // the reporter was killed too
    return std::nullopt;
  }

  void resize(TerminalSize size) override { channel_->resize(size); }
  std::optional<int> exit_status() const override { return status_; }

  // A connection that has ended answers too, and read() then tells the rest.
  bool answers() override {
    const auto probe = session_.open("exit");
    return !probe || Deadline().wait_for((*probe)->read_fd(), POLLIN, Clock::now() + kProbeTimeout);
  }

 private:
  // Returns `text` without the marker and the status. An end that may begin them is held back.
  std::string take_status(std::string text) {
    const size_t length = marker_.size() + kStatusDigits;
    const size_t whole = text.find(marker_);
    if (whole != text.npos && text.size() - whole >= length) {
      status_ =
          static_cast<int>(leading_number(text.substr(whole + marker_.size(), kStatusDigits)));
      return text.erase(whole, length);
    }
    const size_t start = std::min(whole, text.rfind(marker_.front()));
    if (start == text.npos || !marker_.starts_with(text.substr(start, marker_.size()))) return text;
    held_ = text.substr(start);
    return text.erase(start);
  }

  SshSession& session_;  // channel_ keeps it alive
  const std::unique_ptr<SshChannel> channel_;
  const int pid_;
  const std::string script_;
  const std::string marker_;  // of digits, which no mode of a terminal changes
  std::string held_;
  std::optional<int> status_;
};

}  // namespace

Result<std::unique_ptr<Terminal>> SshSession::open_terminal(const std::string& root,
                                                            const CommandSpec& spec) {
  const uint64_t nonce = random_number() | uint64_t{1} << 63;
  std::string script = terminal_script(root, spec);
  auto channel = TRY(open(status_reporter(script_reader(script.size()), nonce), spec.terminal));
  const std::string ready = TRY(ShellHandshake(*channel, {}).await("ready")).detail;
  const int pid = static_cast<int>(leading_number(ready));
  return std::make_unique<SshTerminal>(*this, std::move(channel), pid, std::move(script), nonce);
}

}  // namespace hermitfs
