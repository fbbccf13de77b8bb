#include "base/damage.h"

#include <fmt/chrono.h>

#include "base/io.h"

namespace hermitfs {

std::string damaged_path(const std::string& path) {
  const std::string first =
      fmt::format("{}.damaged-{:%Y%m%d-%H%M%S}", path, fmt::gmtime(std::time(nullptr)));
  std::string name = first;
  for (int count = 2; path_exists(name); ++count) name = fmt::format("{}-{}", first, count);
  return name;
}

}  // namespace hermitfs
