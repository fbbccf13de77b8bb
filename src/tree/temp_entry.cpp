#include "tree/temp_entry.h"

#include <unistd.h>

#include <atomic>

#include "base/clock.h"
#include "base/digest.h"

namespace hermitfs {

std::string unique_tag() {
  static const std::string process = std::to_string(::getpid()) + std::to_string(wall_clock_ns());
  static std::atomic<uint64_t> count = 0;
  return Digest::of(process + std::to_string(++count)).hex().substr(0, kTempTagDigits);
}

Result<RelPath> temp_path_beside(const RelPath& path) {
  return path.parent().child(std::string(kTempPrefix).append(unique_tag()).append(kTempSuffix));
}

TempEntry::~TempEntry() {
  if (is_present_) std::ignore = tree_.unlink(path_);
}

Status TempEntry::rename_to(const RelPath& target, unsigned flags) {
  TRY(tree_.rename(path_, target, flags));
  was_moved();
  return {};
}

}  // namespace hermitfs
