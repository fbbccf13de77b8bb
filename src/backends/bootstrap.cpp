#include "backends/bootstrap.h"

#include <fmt/format.h>

#include <algorithm>

#include "backends/agent_binaries.h"
#include "base/crypto.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr size_t kLargestAgent = 256 << 20;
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

}  // namespace hermitfs
