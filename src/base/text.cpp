#include "base/text.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <clocale>
#include <cwchar>

namespace hermitfs {
namespace {

bool is_control_character(wchar_t c) {
  return c < 0x20 || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) ||
         (c >= 0x2066 && c <= 0x2069) || c > 0x10ffff;
}

}  // namespace

std::string printable(std::string_view bytes) {
  const int outer_errno = errno;
  static const locale_t kUtf8 = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t outer = ::uselocale(kUtf8);
  std::string text;
  while (!bytes.empty()) {
    wchar_t character = 0;
    std::mbstate_t state{};
    size_t size = std::mbrtowc(&character, bytes.data(), bytes.size(), &state);
    if (size > bytes.size() || is_control_character(character)) {
      size = 1;
      text += "\\x" + to_hex(bytes.substr(0, size));
    } else {
      text += bytes.substr(0, size);
    }
    bytes.remove_prefix(size);
  }
  ::uselocale(outer);
  errno = outer_errno;
  return text;
}

std::string shell_quote(std::string_view text) {
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

bool folder_contains(const std::string& folder, const std::string& path) {
  return folder == "/" || (path + "/").starts_with(folder + "/");
}

std::optional<uint64_t> parse_number(std::string_view digits, int base) {
  uint64_t number = 0;
  const auto [end, failure] = std::from_chars(digits.begin(), digits.end(), number, base);
  return failure == std::errc() && end == digits.end() ? std::optional(number) : std::nullopt;
}

uint64_t leading_number(std::string_view text, int base) {
  uint64_t number = 0;
  std::from_chars(text.begin(), text.end(), number, base);
  return number;
}

std::string_view take_field(std::string_view& rest, char terminator) {
  const std::string_view field = rest.substr(0, rest.find(terminator));
  rest.remove_prefix(std::min(field.size() + 1, rest.size()));
  return field;
}

std::vector<std::string> split_records(std::string_view text, char terminator) {
  std::vector<std::string> records;
  while (!text.empty()) records.emplace_back(take_field(text, terminator));
  return records;
}

std::string count_of(uint64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const unsigned char byte : bytes) hex += {kDigits[byte >> 4], kDigits[byte & 15]};
  return hex;
}

std::string to_lower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower)
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
  return lower;
}

}  // namespace hermitfs
