#include "transport/cli_output.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <regex>
#include <sstream>

#include "base/text.h"

namespace hermitfs {
namespace {

// Also short enough for std::regex, which recurses.
constexpr size_t kMaxMessageLength = 2000;

}  // namespace

std::string one_line(std::string_view output) {
  std::string text(output.substr(output.size() - std::min(output.size(), kMaxMessageLength)));
  text = std::regex_replace(text, std::regex("\x1b\\[[0-9;]*m|│|Error:\\s+×"), "");
  text = std::regex_replace(text, std::regex("\\s+"), " ");
  text = std::regex_replace(text, std::regex(" (├|╰)─▶"), ":");
  return printable(std::regex_replace(text, std::regex("^ | $"), ""));
}

nlohmann::json json_in_output(const std::string& output) {
  nlohmann::json found;
  std::istringstream stream(output);
  const size_t size = output.size();
  for (size_t at = 0; at < size; at = std::min(output.find('\n', at), size) + 1) {
    if (output[at] != '{' && output[at] != '[') continue;
    stream.clear();
    stream.seekg(static_cast<std::streamoff>(at));
    try {
      nlohmann::json value;
      stream >> value;
      at = stream.tellg();
      const size_t next = output.find_first_not_of(" \t\r", at);
      if (next == output.npos || output[next] == '\n') found = std::move(value);
    } catch (const nlohmann::json::exception&) {
      continue;  // a warning that happens to start with a bracket
    }
  }
  return found;
}

std::string text_in(const nlohmann::json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : std::string();
}

std::optional<int64_t> parse_timestamp(const std::string& text) {
  std::tm time{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
  if (rest == nullptr) return std::nullopt;
  if (::strptime(rest + std::strspn(rest, ".0123456789"), "%z", &time) == nullptr)
    return std::nullopt;
  const int64_t east_of_utc = time.tm_gmtoff;
  const int64_t seconds = ::timegm(&time) - east_of_utc;
  return seconds > 0 ? std::optional(seconds) : std::nullopt;
}

}  // namespace hermitfs
