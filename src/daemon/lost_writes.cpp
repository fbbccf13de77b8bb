#include "daemon/lost_writes.h"

#include <fmt/core.h>

namespace hermitfs {

std::vector<std::string> describe_lost_writes(RemoteTree* tree) {
  constexpr size_t kMaxNamed = 10;
  if (tree == nullptr) return {};
  const std::vector<LostWrite> lost = tree->lost_writes();
  std::vector<std::string> lines;
  for (size_t i = 0; i < lost.size() && i < kMaxNamed; ++i) lines.push_back(lost[i].text());
  if (lost.size() > kMaxNamed)
    lines.push_back(
        fmt::format("{} files in all have lost a write; the mount's log names each", lost.size()));
  return lines;
}

}  // namespace hermitfs
