#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace hermitfs {

using namespace std::chrono_literals;

// For deadlines and ages.
using Clock = std::chrono::steady_clock;

// Tells the time to a class whose tests must not sleep. The real one is Clock::now.
using TimeSource = std::function<Clock::time_point()>;

// Wall time, in the unit of file times.
inline int64_t wall_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace hermitfs
