#pragma once

#include <list>

#include "command.h"
#include "sandbox/settings.h"

namespace hermitfs {

// The flags of backend_options(), and -F and -p, for each command that takes a SOURCE.
class SettingsFlags {
 public:
  void declare(Arguments& arguments);
  // EINVAL means a mistake in usage.
  Status apply(Settings& settings) const;

 private:
  struct Flag {
    const BackendOption& option;
    std::optional<bool> switched;
    std::vector<std::string> texts;
  };
  std::list<Flag> flags_;
  std::optional<std::string> port_;
};

}  // namespace hermitfs
