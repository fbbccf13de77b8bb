#include "backends/ssh_command.h"

#include <algorithm>

#include "backends/command_words.h"
#include "backends/setting_checks.h"
#include "base/process.h"

namespace hermitfs {
namespace {

// What comes before the word `ssh` belongs to a wrapper. Without that word, nothing is known.
std::vector<std::string>::iterator first_ssh_argument(std::vector<std::string>& words) {
  const auto ssh = std::ranges::find_if(
      words, [](const std::string& word) { return word == "ssh" || word.ends_with("/ssh"); });
  return ssh == words.end() ? ssh : ssh + 1;
}

}  // namespace

Result<std::vector<std::string>> ssh_command_words(const Settings::Text& command) {
  if (find_program(*command)) return std::vector{*command};
  return split_command(command);
}

Status resolve_ssh_command(Settings::Text& command) {
  std::vector<std::string> words = TRY(ssh_command_words(command));
  const std::vector<std::string> given = words;
  make_program_absolute(words.front());
  for (auto word = first_ssh_argument(words); word != words.end(); ++word) {
    const std::string& flag = *(word - 1);
    if ((flag == "-F" || flag == "-i" || flag == "-S") && *word != "none" &&
        word->find_first_of("~%$") != 0)
      make_absolute(*word);
  }
  if (words != given) command.value = join_command(words);
  return {};
}

// Of an option, ssh keeps the first value that it is given. But flags such as -A override that, and
// of those the last one counts.
void force_ssh_options(std::vector<std::string>& words, const std::vector<std::string>& options) {
  const bool has_arguments = words.size() > 1;
  auto place = first_ssh_argument(words);
  for (const std::string& option : options) place = words.insert(place, {"-o", option}) + 2;
  if (has_arguments) words.insert(words.end(), {"-a", "-k", "-x"});
}

}  // namespace hermitfs
