#pragma once

#include <functional>

#include "base/clock.h"

namespace hermitfs {

// Tells the time to a class whose tests must not sleep. The real one is Clock::now.
using TimeSource = std::function<Clock::time_point()>;

}  // namespace hermitfs
