#include "base/damage.h"

#include <fmt/chrono.h>
#include <unistd.h>

namespace hermitfs {

std::string damaged_path(const std::string& path) {
  const std::string first =
      fmt::format("{}.damaged-{:%Y%m%d-%H%M%S}", path, fmt::gmtime(std::time(nullptr)));
  std::string name = first;
  for (int count = 2; ::access(name.c_str(), F_OK) == 0; ++count)
    name = fmt::format("{}-{}", first, count);
  return name;
}

}  // namespace hermitfs
