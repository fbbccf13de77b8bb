#include "base/damage.h"

#include <fmt/chrono.h>

#include "base/io.h"

namespace hermitfs {

std::string damaged_path(const std::string& path) {
  return unused_path(
      fmt::format("{}.damaged-{:%Y%m%d-%H%M%S}", path, fmt::gmtime(std::time(nullptr))));
}

}  // namespace hermitfs
