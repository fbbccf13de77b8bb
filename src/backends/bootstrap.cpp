#include "backends/bootstrap.h"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>

#include "backends/agent_binaries.h"
#include "base/crypto.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr size_t kLargestAgent = 256 << 20;
constexpr size_t kMostNoise = 1 << 20;
// The script asks once for each place that it tries.
constexpr int kMostUploads = 5;

// Follows lines that set $root, $cpu, $sum and $size. It looks in every place before it installs in
// any, so that a reconnect finds the same state folder, and the journal in it.
constexpr std::string_view kStartScript = R"sh(
cd -P -- "$root" 2>/dev/null && root=$PWD
tried=
each_place() {
  try "$1" "$HOME" .cache/hermitfs-agent
  own=hermitfs-agent-$(id -u)
  for base in "${TMPDIR:-/tmp}" /var/tmp "$XDG_RUNTIME_DIR" /dev/shm; do try "$1" "$base" "$own"; done
}
try() {
  [ -n "$2" ] && cd -P -- "$2" 2>/dev/null || return
  dir=${PWD%/}/$3
  agent=$dir/agent-$sum
  case $dir/ in "$root"/*) ;; *) "$1" ;; esac
}
is_ours() { [ -d "$dir" ] && [ ! -L "$dir" ] && [ -O "$dir" ]; }
is_intact() { case $(sha256sum <"$1") in "$sum"*) ;; *) false ;; esac; }
start() {
  is_ours && [ -d "$dir/state" ] && [ -x "$agent" ] && is_intact "$agent" && exec "$agent" "$dir/state"
}
runs() { "$1" </dev/null >/dev/null 2>&1; [ $? -lt 126 ]; }
install() {
  tried="$tried $dir"
  (umask 077 && mkdir -p "$dir") 2>/dev/null && is_ours && chmod 700 "$dir" && mkdir -p "$dir/state" || return
  find "$dir" -maxdepth 1 -name 'part-*' -mmin +60 -exec rm -f {} \; 2>/dev/null
  part=$(mktemp "$dir/part-XXXXXX") || return
  say "send $cpu"
  head -c "$size" | { cat >"$part" || cat >/dev/null; }
  is_intact "$part" && chmod 700 "$part" && runs "$part" && mv -f "$part" "$agent" && start
  rm -f "$part"
}
command -v sha256sum >/dev/null || { say "lacks sha256sum"; exit; }
each_place start
each_place install
say "nowhere$tried"
)sh";

// A line that one of our scripts printed with `say`.
struct Remark {
  std::string verb;
  std::string detail;
};

// Both directions of a channel that no Link has yet.
class Dialogue {
 public:
  Dialogue(Channel& channel, Patience patience)
      : channel_(channel), patience_(std::move(patience)) {
    set_nonblocking(channel.read_fd());
    set_nonblocking(channel.write_fd());
  }

  // The braces make the shell read all of it before it runs any, so that what we send later is
  // left to the commands.
  Status send_script(std::string_view script) {
    return send(
        fmt::format("{{ say() {{ printf '\\n<hermitfs-%s>\\n' \"$1\"; }}\n{}\nexit; }}\n", script));
  }

  Status send(std::string_view bytes) {
    while (!bytes.empty()) {
      TRY(patience_.wait_for(channel_.write_fd(), POLLOUT, Clock::now() + patience_.limit));
      const ssize_t sent = ::write(channel_.write_fd(), bytes.data(), bytes.size());
      if (sent < 0 && errno != EAGAIN && errno != EINTR) return ended();
      bytes.remove_prefix(std::max<ssize_t>(sent, 0));
    }
    return {};
  }

  // Skips noise. The agent's marker is the remark "agent".
  Result<Remark> next_remark() {
    constexpr std::string_view kOpening = "<hermitfs-";
    static_assert(kAgentMarker == "\n<hermitfs-agent>\n");
    const Clock::time_point deadline = Clock::now() + patience_.limit;
    for (;;) {
      const std::string line = TRY(read_line(deadline));
      if (!line.starts_with(kOpening) || !line.ends_with('>')) {
        if (!line.empty()) last_noise_ = line.substr(0, 500);
        continue;
      }
      const std::string text = line.substr(kOpening.size(), line.size() - kOpening.size() - 1);
      const size_t space = text.find(' ');
      return Remark{text.substr(0, space),
                    space == std::string::npos ? "" : text.substr(space + 1, 1000)};
    }
  }

  const std::string& last_noise() const { return last_noise_; }

 private:
  // A byte at a time, since what follows the marker belongs to the Link.
  Result<std::string> read_line(Clock::time_point deadline) {
    std::string line;
    for (char byte = 0;;) {
      const ssize_t got = ::read(channel_.read_fd(), &byte, 1);
      if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
        TRY(patience_.wait_for(channel_.read_fd(), POLLIN, deadline));
        continue;
      }
      if (got <= 0) return ended();
      if (++heard_ > kMostNoise)
        return Error{EPROTO,
                     "the sandbox printed over 1 MiB before the agent started; quiet its "
                     "shell's profile"};
      if (byte == '\n') return line;
      line += byte;
    }
  }

  Error ended() {
    std::string words = channel_.last_words();
    if (words.empty()) words = printable(last_noise_);
    return {kCarrierEnded, words.empty() ? "the connection closed without a word" : words};
  }

  Channel& channel_;
  Patience patience_;
  size_t heard_ = 0;
  std::string last_noise_;
};

Result<std::string> start_script(const std::string& root, const std::vector<AgentBinary>& agents) {
  std::string script = fmt::format("root={}\ncpu=$(uname -m)\ncase $cpu in\n", shell_quote(root));
  for (const AgentBinary& agent : agents) {
    const std::string bytes = TRY(read_file(agent.path, kLargestAgent));
    script += fmt::format("{}) sum={} size={} ;;\n", agent.cpu, sha256_hex(bytes), bytes.size());
  }
  script += "*) say \"cpu $cpu\"; exit ;;\nesac\n";
  script += R"(case $root in /*) ;; *) root=$HOME/$root ;; esac)";
  return script + std::string(kStartScript);
}

Error explain_refusal(const Remark& remark, const std::vector<AgentBinary>& agents) {
  const std::string detail = printable(remark.detail);
  if (remark.verb == "cpu") return no_agent_for(remark.detail, agents);
  if (remark.verb == "lacks")
    return {ENOEXEC, fmt::format("the sandbox has no {}; install coreutils or busybox", detail)};
  if (remark.verb == "nowhere")
    return {ENOEXEC,
            fmt::format("there is nowhere to run the agent in the sandbox (tried: {}). It needs a "
                        "writable folder outside the workspace that has room and is not mounted "
                        "noexec; set TMPDIR there to name one",
                        detail.empty() ? "no folder" : detail)};
  return {EPROTO, "the sandbox answered the agent's start with nonsense"};
}

}  // namespace

Status Patience::wait_for(int fd, short events, Clock::time_point deadline) const {
  pollfd watched{fd, events, 0};
  for (;;) {
    if (stop.stop_requested() || InterruptScope::interrupted()) return Error{EINTR, "interrupted"};
    if (Clock::now() > deadline)
      return Error{ETIMEDOUT, fmt::format("the sandbox did not answer within {} s", limit / 1s)};
    if (::poll(&watched, 1, 50) > 0) return {};
  }
}

Status start_agent(Channel& shell, const std::string& root, const Patience& patience) {
  const std::vector<AgentBinary> agents = TRY(find_agent_binaries());
  Dialogue dialogue(shell, patience);
  TRY(dialogue.send_script(TRY(start_script(root, agents))));
  for (int uploads = 0;; ++uploads) {
    const Remark remark = TRY(dialogue.next_remark());
    if (remark.verb == "agent") return {};
    const auto wanted = std::ranges::find(agents, remark.detail, &AgentBinary::cpu);
    if (remark.verb != "send" || wanted == agents.end() || uploads == kMostUploads)
      return explain_refusal(remark, agents);
    TRY(dialogue.send(TRY(read_file(wanted->path, kLargestAgent))));
  }
}

Status await_agent(Channel& channel, const Patience& patience) {
  Dialogue dialogue(channel, patience);
  while (TRY(dialogue.next_remark()).verb != "agent") continue;
  return {};
}

Result<std::string> run_remote_script(Channel& shell, const std::string& script,
                                      const Patience& patience) {
  Dialogue dialogue(shell, patience);
  TRY(dialogue.send_script(
      fmt::format("echo; echo -; (\n{}\n) </dev/null 2>&1; say \"status $?\"", script)));
  const Remark remark = TRY(dialogue.next_remark());
  const std::string last_line = dialogue.last_noise() == "-" ? "" : dialogue.last_noise();
  if (remark.verb != "status" || remark.detail != "0") return Error{EIO, printable(last_line)};
  return last_line;
}

}  // namespace hermitfs
