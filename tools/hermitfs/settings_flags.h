#pragma once

#include <list>

#include "command.h"
#include "sandbox/settings.h"

namespace hermitfs {

// The common options and those of every backend as flags, for each command that takes a SOURCE.
class SettingsFlags {
 public:
  void declare(Arguments& arguments);
  // EINVAL means a mistake in usage.
  Status apply(Settings& settings) const;

 private:
  void declare(Arguments& arguments, const Option& option);

  struct Flag {
    const Option& option;
    std::optional<bool> switched;
    std::vector<std::string> texts;
  };
  std::list<Flag> flags_;
};

}  // namespace hermitfs
