#include "backends/ssh_terminal.h"

#include <fmt/format.h>

#include <charconv>
#include <thread>

#include "base/text.h"

namespace hermitfs {
namespace {

// The script holds environment values, so it is typed in, unseen, and is in no argument list.
std::string script_reader(size_t size) {
  return "exec /bin/sh -c " +
         shell_quote(fmt::format(R"({}; modes=$(stty -g); stty raw -echo; say ready; )"
                                 R"(script=$(head -c {}); stty "$modes"; eval "$script")",
                                 kDefineSay, size));
}

// The shell stays, and outlives signals, because OpenShell reports any death by one as status 1.
std::string terminal_script(const std::string& root, const CommandSpec& spec) {
  std::string script = "say \"group $$\"\n";
  script += fmt::format("cd -- {} || exit {}\n", shell_quote(root + "/" + spec.folder.str()),
                        kCommandFailed);
  script += "trap : HUP INT QUIT TERM USR1 USR2\nexec 3>&2 2>/dev/null\n(exec 2>&3 3>&-\n";
  for (const std::string& entry : spec.environment)
    script += fmt::format("export {}\n", shell_quote(entry));
  script += "exec";
  for (const std::string& word : spec.argv) script += " " + shell_quote(word);
  return script + ")\nexit $?";
}

class SshTerminal final : public Terminal {
 public:
  SshTerminal(std::shared_ptr<SshSession> session, std::unique_ptr<SshChannel> channel, int group)
      : session_(std::move(session)), channel_(std::move(channel)), group_(group) {}

  // Closing a channel kills nothing on OpenShell.
  ~SshTerminal() override {
    if (exit_status()) return;
    const std::string script = fmt::format(
        "kill -TERM -{0} && kill -HUP -{0} && {{ sleep 2; kill -KILL -{0}; }} >/dev/null 2>&1 &",
        group_);
    // On another thread, since this one may be here because it was interrupted.
    std::thread([&] { std::ignore = run(script); }).join();
  }

  int fd() const override { return channel_->read_fd(); }
  void resize(TerminalSize size) override { channel_->resize(size); }
  Status signal(int number) override { return run(fmt::format("kill -{} -{}", number, group_)); }
  std::optional<int> exit_status() const override { return channel_->exit_status(); }

 private:
  // OpenShell ignores SSH's own request for a signal.
  Status run(const std::string& script) {
    return run_remote_script(*TRY(session_->open(kRemoteShell)), script, {.limit = 5s});
  }

  const std::shared_ptr<SshSession> session_;
  const std::unique_ptr<SshChannel> channel_;
  const int group_;
};

}  // namespace

Result<std::unique_ptr<Terminal>> open_ssh_terminal(std::shared_ptr<SshSession> session,
                                                    const std::string& root,
                                                    const CommandSpec& spec) {
  const std::string script = terminal_script(root, spec);
  auto channel = TRY(session->open(script_reader(script.size()), spec.terminal));
  Dialogue dialogue(*channel, {});
  TRY(dialogue.await("ready"));
  TRY(dialogue.send(script));
  const std::string digits = TRY(dialogue.await("group")).detail;
  int group = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), group);
  if (group < 2) return Error{EPROTO, "the sandbox's terminal named no process"};
  return std::make_unique<SshTerminal>(std::move(session), std::move(channel), group);
}

}  // namespace hermitfs
