#include "policy/hidden_settings.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <optional>
#include <set>
#include <span>

#include "base/text.h"
#include "policy/git_config.h"

namespace hermitfs {
namespace {

constexpr std::string_view kHiddenMark = "# hermitfs hides a setting here: ";

struct PlainSetting {
  std::string_view section;  // as its header is written
  std::string_view key;      // "*" for any
};

constexpr PlainSetting kMercurialSettings[] = {
    {"[ui]", "username"}, {"[paths]", "*"}, {"[phases]", "publish"}, {"[phases]", "new-commit"}};
constexpr PlainSetting kJujutsuSettings[] = {
    {"[user]", "name"}, {"[user]", "email"}, {"[revset-aliases]", "*"}};

std::string_view without_end_blanks(std::string_view text) {
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

// Every line that is served is a comment, a listed header, or a listed key under such a header. So
// however the tool reads the hidden lines, what it gets sets nothing else.
ServedConfig serve_plain_settings(std::string_view text, std::span<const PlainSetting> plain) {
  ServedConfig served;
  std::string_view section;
  while (!text.empty()) {
    const std::string_view whole = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    text.remove_prefix(whole.size());
    const std::string_view line = without_end_blanks(whole);
    if (line.starts_with('[')) section = line;
    const std::string_view key = without_end_blanks(line.substr(0, line.find('=')));
    const bool is_setting =
        key.size() < line.size() && (std::isalnum(static_cast<unsigned char>(line[0])) != 0 ||
                                     line[0] == '"' || line[0] == '\'');
    const bool is_listed = std::ranges::any_of(plain, [&](const PlainSetting& each) {
      return each.section == section &&
             (line == section || (is_setting && (each.key == "*" || each.key == key)));
    });
    const bool is_one_line =
        std::ranges::none_of(line, [](unsigned char byte) { return byte < ' ' && byte != '\t'; });
    if (is_one_line && (line.empty() || line.starts_with('#') || is_listed)) {
      served.text += whole;
      continue;
    }
    served.text += hide_setting(whole);
    if (!line.starts_with('['))
      served.hidden.push_back(std::string(section) + ' ' + std::string(key));
  }
  return served;
}

std::optional<std::string> from_hex_digits(std::string_view digits) {
  std::string bytes;
  for (; digits.size() >= 2; digits.remove_prefix(2)) {
    const std::optional<uint64_t> byte = parse_number(digits.substr(0, 2), 16);
    if (!byte) return {};
    bytes += static_cast<char>(*byte);
  }
  return digits.empty() ? std::optional(bytes) : std::nullopt;
}

// `on_restored` is given the offset of each setting in the result.
std::string restore_comments(std::string_view text,
                             const std::function<void(size_t)>& on_restored) {
  std::string restored;
  for (size_t at = 0; (at = text.find(kHiddenMark)) != text.npos;) {
    const size_t start = at + kHiddenMark.size();
    const size_t end = std::min(text.find('\n', start), text.size() - 1) + 1;
    const auto setting = from_hex_digits(without_end_blanks(text.substr(start, end - start)));
    restored += text.substr(0, setting ? at : end);
    text.remove_prefix(end);
    if (!setting) continue;
    on_restored(restored.size());
    restored.append(*setting).append(setting->ends_with('\n') ? "" : "\n");
  }
  return restored.append(text);
}

}  // namespace

std::string hide_setting(std::string_view setting) {
  return std::string(kHiddenMark) + to_hex(setting) + '\n';
}

bool has_hidden_settings(std::string_view text) { return text.find(kHiddenMark) != text.npos; }

std::string restore_settings(std::string_view text) {
  return restore_comments(text, [](size_t) {});
}

std::string restore_git_settings(std::string_view text) {
  std::set<std::string> set_anew;
  std::ignore = parse_git_config(text, [&](const GitSetting& setting) {
    // These two take any number of values.
    if (setting.name != "helper" && setting.name != "extraheader") set_anew.insert(setting.key());
    return Status();
  });
  std::set<size_t> offsets;
  const std::string restored = restore_comments(text, [&](size_t at) { offsets.insert(at); });
  std::string kept;
  size_t copied = 0;
  std::ignore = parse_git_config(restored, [&](const GitSetting& setting) {
    if (offsets.contains(setting.begin) && set_anew.contains(setting.key())) {
      kept.append(restored, copied, setting.begin - copied).push_back('\n');
      copied = setting.end;
    }
    return Status();
  });
  return kept.append(restored, copied);
}

ServedConfig serve_mercurial_config(std::string_view text) {
  return serve_plain_settings(text, kMercurialSettings);
}

ServedConfig serve_jujutsu_config(std::string_view text) {
  return serve_plain_settings(text, kJujutsuSettings);
}

}  // namespace hermitfs
