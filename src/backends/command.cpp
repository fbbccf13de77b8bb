// Any program that runs a shell over its stdin and stdout, such as `docker exec -i`. Whoever set
// that up owns the sandbox, so hermitfs never removes anything in it.

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "backends/command_words.h"
#include "backends/setting_checks.h"
#include "backends/shell_backend.h"
#include "base/text.h"

namespace hermitfs {
namespace {

struct CommandSettings {
  Settings::Text via;
};

// As in `docker exec -i box bash -l`: the last word that is not a flag is a shell.
bool ends_in_shell(const std::vector<std::string>& words) {
  static const std::set<std::string> kShells{"sh", "ash", "bash", "dash", "fish", "ksh", "zsh"};
  const auto last = std::find_if(words.rbegin(), words.rend(), [](const std::string& word) {
    return word == "--" || !word.starts_with('-');
  });
  return last != words.rend() && kShells.contains(last->substr(last->rfind('/') + 1));
}

class CommandBackend final : public ShellBackend {
 public:
  using ShellBackend::ShellBackend;

  Result<std::string> check() override {
    if (settings().name->empty()) return std::string("it needs only the program that --via names");
    return version();
  }

  // Only the path, since an unknown program may take --version for a command.
  Result<std::string> version() override { return printable(TRY(shell_program(false)).argv[0]); }

 private:
  // It never gets the user's terminal, which a sandbox on this machine could type into. It runs in
  // "/", since a program that reads its configuration from the workspace would obey the sandbox.
  Result<Program> shell_program(bool /*may_prompt*/) const override {
    const Settings::Text& via = settings().section<CommandSettings>().via;
    if (via->empty())
      return Error{EINVAL, fmt::format("{} needs --via, the command that runs a shell in it, such "
                                       "as --via 'docker exec -i {}'",
                                       settings().source(), *settings().name)};
    std::vector<std::string> argv = TRY(split_command(via));
    const std::optional<std::string> program = find_program(argv[0]);
    if (!program)
      return Error{ENOENT, fmt::format("cannot find the program {}; install it, or give another "
                                       "--via. No shell reads --via, so ~ and $ are not expanded",
                                       printable(argv[0]))};
    argv[0] = *program;
    if (ends_in_shell(argv)) argv.emplace_back("-c");
    argv.emplace_back("/bin/sh");
    return program_in("/", std::move(argv));
  }

  Error explain_exit(const std::string& output) const override {
    return {EHOSTUNREACH,
            fmt::format("the --via command of {} ended before a shell answered ({}). It must run "
                        "/bin/sh and pass its stdin on, which `docker exec` and `kubectl exec` do "
                        "only with -i",
                        settings().source(), output)};
  }
};

// A missing --via is no error yet, since the sandbox's record may have one.
Status resolve_command(Settings& settings) {
  TRY(check_sandbox_name(settings.name));
  // A workspace is not mixed into the home unless the user asks for that.
  if (settings.remote_dir->empty() && !settings.workspace->empty())
    settings.remote_dir.value = "hermitfs/" + *settings.name;
  normalize_remote_path(settings.remote_dir.value);

  Settings::Text& via = settings.section<CommandSettings>().via;
  if (via->empty()) return {};
  std::vector<std::string> words = TRY(split_command(via));
  if (words[0].starts_with('/') || words[0].find('/') == std::string::npos) return {};
  make_absolute(words[0]);
  via.value = join_command(words);
  return {};
}

}  // namespace

BackendDescriptor describe_command() {
  return {
      .scheme = "command",
      .source_syntax = "command://NAME",
      .traits = {.owns = BackendTraits::Owns::kNothing},
      .options = {{"via", "COMMAND", &CommandSettings::via, Option::Persistence::kSticky,
                   "What runs a shell in the sandbox, such as 'docker exec -i box'"}},
      .resolve = resolve_command,
      .create = make_backend<CommandBackend>,
  };
}

}  // namespace hermitfs
