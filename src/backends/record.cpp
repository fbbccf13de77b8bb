#include "backends/record.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "base/xdg.h"

namespace hermitfs {

WallTime wall_time_now() {
  return std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
}

std::string format_time(WallTime time) {
  return fmt::format("{:%FT%TZ}", fmt::gmtime(seconds_of(time)));
}

std::string_view name_of(SandboxRecord::State state) {
  constexpr std::array kNames{"pending", "ready", "removing", "removing-pending"};
  return kNames.at(static_cast<size_t>(state));
}

Result<std::string> SandboxRecord::state_folder() const { return state_home("sandboxes/" + id); }

Result<std::string> SandboxRecord::cache_folder() const { return cache_home("sandboxes/" + id); }

Result<std::string> SandboxRecord::state_path() const {
  return TRY(state_home_path()) + "/sandboxes/" + id;
}

Result<std::string> SandboxRecord::history_path() const { return TRY(state_path()) + "/history"; }

std::vector<RecordedOption> options_to_record(const Settings& settings) {
  std::vector<RecordedOption> options;
  for (const Option& option : options_of(*settings.backend)) {
    Settings::List setting = option.read(settings);
    if (option.persistence != Option::Persistence::kAlias && !setting->empty())
      options.push_back({option.name, std::move(setting.value), std::move(setting.origin)});
  }
  return options;
}

std::string recreate_command(const std::string& source, std::string_view flag) {
  const bool plain = std::ranges::all_of(source, [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("@:/._-").find(c) != std::string_view::npos;
  });
  return fmt::format("`hermitfs recreate {}{}{}`", printable(plain ? source : shell_quote(source)),
                     flag.empty() ? "" : " ", flag);
}

std::string advice_to_forget(const std::string& source) {
  return fmt::format("If that never works, {} drops the record and leaves any machine as it is",
                     recreate_command(source, "--forget"));
}

}  // namespace hermitfs
