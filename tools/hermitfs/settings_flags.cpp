#include "settings_flags.h"

namespace hermitfs {
namespace {

std::string heading_for(const std::vector<BackendKind>& backends) {
  // The first backend of two is the one that the flag was made for.
  return backends.empty() || backends.size() > 2 ? "Options"
                                                 : "For " + std::string(name_of(backends[0]));
}

}  // namespace

void SettingsFlags::declare(Arguments& arguments) {
  for (const BackendOption& option : backend_options()) {
    arguments.heading(heading_for(option.backends));
    Flag& flag = flags_.emplace_back(option);
    const std::string name = "--" + option.name;
    if (option.kind == BackendOption::Kind::kSwitch)
      arguments.toggle(option.name, flag.switched, option.help);
    else
      arguments.option(option.name == "ssh-config" ? "-F," + name : name, option.placeholder,
                       flag.texts, option.help);
  }
  arguments.heading(heading_for({BackendKind::kSsh}));
  arguments.option("-p,--port", "PORT", port_, "The SSH host's port");
  arguments.heading(heading_for({}));
}

Status SettingsFlags::apply(Settings& settings) const {
  for (const Flag& flag : flags_) {
    const std::string origin = "--" + flag.option.name;
    if (flag.switched) TRY(flag.option.apply(settings, *flag.switched ? "true" : "false", origin));
    for (const std::string& text : flag.texts) TRY(flag.option.apply(settings, text, origin));
  }
  if (port_) settings.ssh.port.set(*port_, "--port");
  return {};
}

}  // namespace hermitfs
