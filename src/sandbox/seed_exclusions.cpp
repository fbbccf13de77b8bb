#include "sandbox/seed_exclusions.h"

#include "base/atomic_file.h"
#include "base/codec.h"
#include "base/io.h"

namespace hermitfs {
namespace {

struct SeedExclusions {
  static constexpr int kFormat = 1;
  static constexpr const char* kName = "/left-home";
  static constexpr size_t kLargest = 32 << 20;

  int format = 0;
  std::vector<LeftOut> paths;
  HERMITFS_FIELDS(format, paths)
};

}  // namespace

Status store_seed_exclusions(const std::string& state_folder, std::vector<LeftOut> paths) {
  return write_atomically(state_folder + SeedExclusions::kName,
                          encode(SeedExclusions{SeedExclusions::kFormat, std::move(paths)}),
                          AtomicFile::kVolatile);
}

std::vector<LeftOut> load_seed_exclusions(const std::string& state_folder) {
  const auto bytes = read_file(state_folder + SeedExclusions::kName, SeedExclusions::kLargest);
  auto stored = bytes ? decode<SeedExclusions>(*bytes) : bytes.error();
  if (!stored || stored->format != SeedExclusions::kFormat) return {};
  return std::move(stored->paths);
}

}  // namespace hermitfs
