#include "settings_flags.h"

#include "backends/backend.h"

namespace hermitfs {

void SettingsFlags::declare(Arguments& arguments) {
  arguments.heading("For every backend");
  for (const Option& option : common_options()) declare(arguments, option);
  for (const BackendDescriptor& backend : backend_descriptors()) {
    arguments.heading("For " + std::string(backend.scheme));
    for (const Option& option : backend.options)
      if (!option.help.empty()) declare(arguments, option);
  }
  arguments.heading("Options");
}

void SettingsFlags::declare(Arguments& arguments, const Option& option) {
  Flag& flag = flags_.emplace_back(option);
  const std::string short_flag = option.short_name ? std::string{'-', option.short_name, ','} : "";
  if (option.kind == Option::Kind::kSwitch)
    arguments.toggle(option.name, flag.switched, option.help);
  else
    arguments.option(short_flag + "--" + option.name, option.placeholder, flag.texts, option.help);
}

Status SettingsFlags::apply(Settings& settings) const {
  for (const Flag& flag : flags_) {
    const std::string& name = flag.option.name;
    if (flag.switched)
      TRY(apply_option(settings, name, *flag.switched ? "true" : "false", "--" + name));
    for (const std::string& text : flag.texts) TRY(apply_option(settings, name, text, "--" + name));
  }
  return {};
}

}  // namespace hermitfs
