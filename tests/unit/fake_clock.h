#pragma once

#include "base/clock.h"

namespace hermitfs {

// A clock that moves only when the test moves it.
struct FakeClock {
  Clock::time_point now = Clock::time_point() + 1h;
  TimeSource source() {
    return [this] { return now; };
  }
};

}  // namespace hermitfs
