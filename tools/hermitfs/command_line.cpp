// The one file that includes CLI11.

#include "command_line.h"

#include <fmt/core.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <filesystem>
#include <system_error>

#include "backends/command_words.h"
#include "base/text.h"
#include "console.h"
#include "transport/bootstrap.h"

namespace hermitfs {
namespace {

constexpr const char* kDescription =
    "Mounts a sandbox's files as a local folder, and runs commands there.";

std::string version_text() {
  std::string cpus;
  if (const auto agents = find_agent_binaries())
    for (const AgentBinary& agent : *agents) cpus += " " + agent.cpu;
  return "hermitfs " HERMITFS_VERSION "\nagents:" + (cpus.empty() ? " none" : cpus);
}

CLI::Option* add_single(CLI::App& app, const std::string& names,
                        const std::function<void(const std::string&)>& store,
                        const std::string& help) {
  return app.add_option_function<std::string>(names, store, help)->type_name("");
}

// mount.fuse3 runs "hermitfs SOURCE MOUNTPOINT -o OPTIONS". Every source holds a colon, and no
// command's name does.
bool is_mount_helper_call(const std::vector<std::string>& words) {
  return words.size() >= 2 && !words[0].starts_with('-') && words[0].find(':') != std::string::npos;
}

int complain_of_usage(const std::string& problem, const std::string& program, int status) {
  print_error(printable(problem) + "\nTry '" + program + " --help'.");
  return status;
}

// Returns the exit status if the program is to end here, as it does after --help.
std::optional<int> parse_words(CLI::App& app, std::vector<std::string> words, int usage_status) {
  std::ranges::reverse(words);
  try {
    app.parse(words);
    return std::nullopt;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return complain_of_usage(error.what(), app.get_name(), usage_status);
  }
}

// In words that lack "--", the first that is neither an option, its value, nor a folder for DIR.
size_t start_of_command(const CLI::App& app, const std::vector<std::string>& words) {
  bool has_folder = false;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i].starts_with('-')) {
      const CLI::Option* option = app.get_option_no_throw(words[i]);
      if (option && option->get_items_expected_min() > 0) ++i;
    } else if (std::error_code ignored; std::exchange(has_folder, true) ||
                                        !std::filesystem::is_directory(words[i], ignored)) {
      return i;
    }
  }
  return words.size();
}

// EPIPE gets no message: the reader has left on purpose, as `head` does.
Result<int> stdout_failed(const Command& command, int code) {
  if (code == EPIPE) return command.failure_status();
  return os_error("stdout", code);
}

Result<int> run_and_flush(Command& command) {
  try {
    const int status = TRY(command.run());
    return std::fflush(stdout) == 0 ? status : stdout_failed(command, errno);
  } catch (const std::system_error& error) {  // from fmt::print, once its buffer is full
    if (std::ferror(stdout) == 0) throw;
    return stdout_failed(command, error.code().value());
  }
}

int run_entry(const CommandEntry& entry, std::vector<std::string> words) {
  const std::unique_ptr<Command> command = entry.make();
  CLI::App app(entry.summary, std::string("hermitfs ") + entry.name);
  Arguments arguments(app);
  bool verbose = false;
  arguments.flag("-v,--verbose", verbose, "Say what is going on");
  command->declare(arguments);

  const auto dashes = std::ranges::find(words, "--");
  if (arguments.trailing_words() && dashes != words.end()) {
    arguments.trailing_words()->assign(dashes + 1, words.end());
    words.erase(dashes, words.end());
  } else if (arguments.takes_command()) {
    if (const size_t start = start_of_command(app, words); start < words.size()) {
      words.insert(words.begin() + static_cast<ptrdiff_t>(start), "--");
      return complain_of_usage(fmt::format("'--' is missing before the command. Write: {} {}",
                                           app.get_name(), join_command(words)),
                               app.get_name(), command->usage_status());
    }
  }
  if (const auto status = parse_words(app, std::move(words), command->usage_status()))
    return *status;

  log_to_console(verbose);
  const Result<int> status = run_and_flush(*command);
  if (status) return *status;
  if (status.code() == kUsageErrorCode)
    return complain_of_usage(status.error().message, app.get_name(), command->usage_status());
  print_error(status.error().message);
  return command->failure_status();
}

int run_without_command(const std::vector<CommandEntry>& commands,
                        const std::vector<std::string>& words) {
  if (!words.empty() && !words[0].starts_with('-'))
    return complain_of_usage("there is no command '" + words[0] + "'", "hermitfs", kExitUsage);
  CLI::App app(kDescription, "hermitfs");
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.set_version_flag("-V,--version", version_text, "Print the version and exit");
  app.footer("'hermitfs COMMAND --help' lists a command's options. See also: man hermitfs");
  for (const CommandEntry& entry : commands)
    app.add_subcommand(entry.name, entry.summary)->group("Commands");
  if (const auto status = parse_words(app, words, kExitUsage)) return *status;
  return complain_of_usage("a command must come first", "hermitfs", kExitUsage);
}

}  // namespace

void Arguments::flag(const std::string& names, bool& value, const std::string& help) {
  app_.add_flag_function(
      names, [&value](int64_t count) { value = count > 0; }, help);
}

void Arguments::toggle(const std::string& name, std::optional<bool>& value,
                       const std::string& help) {
  app_.add_flag_function(
      "--" + name, [&value](int64_t count) { value = count > 0; }, help);
  app_.add_flag_callback("--no-" + name, [&value] { value = false; })->group("");
}

void Arguments::hidden_flag(const std::string& name, bool& value) {
  flag(name, value, "");
  app_.get_option(name)->group("");
}

void Arguments::option(const std::string& names, const std::string& placeholder,
                       std::optional<std::string>& value, const std::string& help) {
  const auto store = [&value](const std::string& text) { value = text; };
  add_single(app_, names, store, help)->type_name(placeholder);
}

void Arguments::option(const std::string& names, const std::string& placeholder,
                       std::vector<std::string>& values, const std::string& help) {
  const auto store = [&values](const CLI::results_t& texts) { return values = texts, true; };
  app_.add_option(names, store, help)->take_all()->type_name(placeholder);
}

void Arguments::required_option(const std::string& names, const std::string& placeholder,
                                std::string& value, const std::string& help) {
  const auto store = [&value](const std::string& text) { value = text; };
  add_single(app_, names, store, help)->type_name(placeholder)->required();
}

void Arguments::operand(const std::string& name, std::optional<std::string>& value,
                        const std::string& help) {
  option(name, "", value, help);
}

void Arguments::required_operand(const std::string& name, std::string& value,
                                 const std::string& help) {
  required_option(name, "", value, help);
}

void Arguments::operands(const std::string& name, std::vector<std::string>& values,
                         const std::string& help) {
  app_.add_option(name, values, help)->required()->option_text("...");
}

void Arguments::folder_operand(std::string& folder) {
  folder = ".";
  const auto store = [&folder](const std::string& text) { folder = text; };
  add_single(app_, "DIR", store,
             "A folder inside a mount or its workspace (default: the current one)");
}

void Arguments::trailing(std::vector<std::string>& words, const std::string& help) {
  trailing_words_ = &words;
  app_.footer(help);
}

void Arguments::trailing_command(std::vector<std::string>& words, const std::string& help) {
  trailing(words, help);
  takes_command_ = true;
}

void Arguments::examples(const std::vector<Example>& list) {
  std::string text = "Examples:\n";
  for (const Example& example : list)
    text += fmt::format("  # {}\n  hermitfs {}\n", example.effect, example.words);
  app_.description(app_.get_description() + "\n\n" + text);
}

void Arguments::heading(const std::string& title) { app_.option_defaults()->group(title); }

int run_command_line(const std::vector<CommandEntry>& commands, std::vector<std::string> words) {
  if (is_mount_helper_call(words)) words.insert(words.begin(), {"mount", "--from-mount-helper"});
  // Options that every command has may come before its name.
  if (words.size() >= 2 && (words[0] == "-v" || words[0] == "--verbose"))
    std::swap(words[0], words[1]);
  for (const CommandEntry& entry : commands)
    if (!words.empty() && words[0] == entry.name)
      return run_entry(entry, {words.begin() + 1, words.end()});
  return run_without_command(commands, words);
}

}  // namespace hermitfs
