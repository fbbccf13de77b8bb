#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.h"
#include "sandbox/settings.h"

namespace hermitfs {
namespace {

using std::chrono::milliseconds;

struct DurationUnit {
  std::string_view suffix;
  milliseconds size;
};
constexpr std::array<DurationUnit, 5> kDurationUnits{
    {{"d", 24h}, {"h", 1h}, {"m", 1min}, {"s", 1s}, {"ms", 1ms}}};

// Far from overflowing once it is counted in nanoseconds.
constexpr milliseconds kLongestDuration = std::chrono::days(36500);

}  // namespace

Result<milliseconds> parse_duration(const std::string& text) {
  const Error malformed{EINVAL, fmt::format("'{}' is not a duration of up to 100 years, such as "
                                            "500ms, 90s, 1h30m or 7d",
                                            printable(text))};
  milliseconds total{};
  if (text == "0") return total;
  std::string_view rest = text;
  do {
    uint32_t count = 0;
    const auto [end, failure] = std::from_chars(rest.begin(), rest.end(), count);
    rest = {end, rest.end()};
    const std::string_view suffix = rest.substr(0, rest.find_first_of("0123456789"));
    const auto* unit = std::ranges::find(kDurationUnits, suffix, &DurationUnit::suffix);
    if (failure != std::errc() || unit == kDurationUnits.end()) return malformed;
    total += count * unit->size;
    if (total > kLongestDuration) return malformed;
    rest.remove_prefix(suffix.size());
  } while (!rest.empty());
  return total;
}

std::string format_duration(milliseconds duration) {
  std::string text;
  for (const DurationUnit& unit : kDurationUnits) {
    if (duration >= unit.size) text += fmt::format("{}{}", duration / unit.size, unit.suffix);
    duration %= unit.size;
  }
  return text.empty() ? "0" : text;
}

}  // namespace hermitfs
