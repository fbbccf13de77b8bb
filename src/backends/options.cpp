#include "backends/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "backends/backend.h"
#include "base/text.h"

namespace hermitfs {
namespace {

using std::chrono::milliseconds;
using Texts = std::vector<std::string>;

struct DurationUnit {
  std::string_view suffix;
  milliseconds size;
};
constexpr std::array<DurationUnit, 5> kDurationUnits{
    {{"d", 24h}, {"h", 1h}, {"m", 1min}, {"s", 1s}, {"ms", 1ms}}};

// Far from overflowing once it is counted in nanoseconds.
constexpr milliseconds kMaxDuration = std::chrono::days(36500);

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
    if (total > kMaxDuration) return malformed;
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

Status parse_value(std::string& value, const std::string& text) {
  if (text.empty()) return Error{EINVAL, "it needs a value"};
  value = text;
  return {};
}
Texts format_value(const std::string& value) { return value.empty() ? Texts{} : Texts{value}; }

Status parse_value(Texts& values, const std::string& text) {
  return parse_value(values.emplace_back(), text);
}
Texts format_value(const Texts& values) { return values; }

Status parse_value(bool& value, const std::string& text) {
  if (text != "true" && text != "false") return Error{EINVAL, "it is either true or false"};
  value = text == "true";
  return {};
}
Texts format_value(bool value) { return {value ? "true" : "false"}; }

Status parse_value(Mode& value, const std::string& text) {
  if (text != "remote" && text != "mirror") return Error{EINVAL, "it is either remote or mirror"};
  value = text == "mirror" ? Mode::kMirror : Mode::kRemote;
  return {};
}
Texts format_value(Mode value) { return {std::string(name_of(value))}; }

// A bare number counts seconds.
Status parse_value(milliseconds& value, const std::string& text) {
  const bool bare = !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
  value = TRY(parse_duration(bare ? text + "s" : text));
  return {};
}
Texts format_value(milliseconds value) { return {format_duration(value)}; }

const std::vector<Option>& common_options() {
  using enum Option::Persistence;
  static const std::vector<Option> kOptions{
      {"workspace", "DIR", &Settings::workspace, kPerMount,
       "The host folder to seed the sandbox from, or to mirror"},
      {"mode", "remote|mirror", &Settings::mode, kPerMount,
       "Which side holds the truth: the sandbox (remote) or the host (mirror)"},
      {"remote-dir", "PATH", &Settings::remote_dir, kFixed,
       "The remote folder: the one in the sandbox to mount or mirror"},
      {"agent-workspace", "DIR", &Settings::agent_workspace, kPerMount,
       "A second host folder, copied once beside the remote folder and never back"},
      {"read-only", "", &Settings::read_only, kPerMount, "Refuse every change through the mount"},
      {"write-behind", "", &Settings::write_behind, kSticky,
       "Acknowledge changes before the sandbox has them; it is remembered"},
      {"attach-only", "", &Settings::attach_only, kPerMount,
       "Use a sandbox that someone else made: never create, seed or remove it"},
      {"grace", "DURATION", &Settings::grace, kPerMount,
       "End a command, but not a job, after this long without a connection (1h)"},
      {"prune-idle", "DURATION", &Settings::prune_idle, kSticky,
       "Let prune remove it after this long unused (24h; 0 for never)"},
      {"prune-age", "DURATION", &Settings::prune_age, kSticky,
       "Let prune remove it this long after it was made (7d; 0 for never)"},
  };
  return kOptions;
}

std::vector<Option> options_of(const BackendDescriptor& backend) {
  std::vector<Option> options;
  for (const Option& option : common_options())
    if (backend.traits.attachable || option.name != "attach-only") options.push_back(option);
  options.insert(options.end(), backend.options.begin(), backend.options.end());
  return options;
}

std::string Settings::source() const {
  if (backend->format_source) return backend->format_source(*this);
  return fmt::format("{}://{}", backend->scheme, *name);
}

}  // namespace hermitfs
