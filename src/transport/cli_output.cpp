#include "transport/cli_output.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <regex>
#include <sstream>

#include "base/text.h"

namespace hermitfs {
namespace {

// Also short enough for std::regex, which recurses.
constexpr size_t kLongestComplaint = 2000;

}  // namespace

std::string one_line(std::string_view output) {
  std::string text(output.substr(output.size() - std::min(output.size(), kLongestComplaint)));
  text = std::regex_replace(text, std::regex("\x1b\\[[0-9;]*m|│|Error:\\s+×"), "");
  text = std::regex_replace(text, std::regex("\\s+"), " ");
  text = std::regex_replace(text, std::regex(" (├|╰)─▶"), ":");
  return printable(std::regex_replace(text, std::regex("^ | $"), ""));
}

nlohmann::json json_in_output(const std::string& output) {
  const std::string text = "\n" + output;
  std::istringstream stream(text);
  for (size_t at = text.find("\n{"); at != text.npos; at = text.find("\n{", at + 1)) {
    stream.clear();
    stream.seekg(static_cast<std::streamoff>(at));
    try {
      nlohmann::json object;
      stream >> object;
      return object;
    } catch (const nlohmann::json::exception&) {
      continue;  // a warning that happens to start with a brace
    }
  }
  return nlohmann::json::object();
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
