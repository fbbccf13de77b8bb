#pragma once

#include <chrono>
#include <cstdint>

namespace hermitfs {

using namespace std::chrono_literals;

// For deadlines and ages.
using Clock = std::chrono::steady_clock;

// Wall time, in the unit of file times.
inline int64_t wall_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace hermitfs
