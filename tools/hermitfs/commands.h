#pragma once

#include <memory>

#include "command.h"

namespace hermitfs {

// mount_commands.cpp

// sync_commands.cpp

// sandbox_commands.cpp

}  // namespace hermitfs
