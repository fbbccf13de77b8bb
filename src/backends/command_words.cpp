#include "backends/command_words.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "backends/setting_checks.h"
#include "base/text.h"

namespace hermitfs {

Result<std::vector<std::string>> split_command(const Settings::Text& command) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = '\0';
  for (size_t i = 0; i < command->size(); ++i) {
    const char c = (*command)[i];
    const bool escapes = c == '\\' && quote != '\'' && i + 1 < command->size() &&
                         (!quote || command->find_first_of("\"\\$`\n", i + 1) == i + 1);
    if (escapes && (*command)[++i] == '\n') continue;
    if (!quote && (c == ' ' || c == '\t' || c == '\n')) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    if (quote ? c == quote : (c == '\'' || c == '"'))
      quote = quote ? '\0' : c;
    else
      words.back() += (*command)[i];
  }
  if (quote) return invalid_setting(command, "has a quote that is not closed");
  if (words.empty() || words.front().empty()) return invalid_setting(command, "names no program");
  return words;
}

std::string join_command(const std::vector<std::string>& words) {
  const auto is_plain = [](char c) {
    return is_name_character(c) || std::string_view("/=:,@%+").find(c) != std::string_view::npos;
  };
  std::string command;
  for (const std::string& word : words) {
    if (!command.empty()) command += ' ';
    command += !word.empty() && std::ranges::all_of(word, is_plain) ? word : shell_quote(word);
  }
  return command;
}

}  // namespace hermitfs
