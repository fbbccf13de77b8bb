// The input is tried as a seed's manifest, and spelled out into a lying agent's deltas.

#include <fuzzer/FuzzedDataProvider.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "history/migration.h"
#include "remotesync/rescue_receiver.h"

namespace hermitfs {
namespace {

// Mostly well formed, or the fuzzer would hardly ever get past the first check.
sync::Delta fuzzed_delta(FuzzedDataProvider& input) {
  const auto rarely = [&] { return input.ConsumeIntegral<uint8_t>() > 240; };
  sync::Delta delta{.first = !rarely(), .data = input.ConsumeRandomLengthString(12)};
  if (const auto path = RelPath::parse(input.ConsumeRandomLengthString(12))) delta.path = *path;
  delta.hole = rarely() ? input.ConsumeIntegral<uint16_t>() : 0;
  while (rarely())
    delta.holes.push_back({input.ConsumeIntegral<uint16_t>(), input.ConsumeIntegral<uint64_t>()});
  delta.wanted = {
      .kind = static_cast<sync::Kind>(input.ConsumeIntegralInRange<uint8_t>(0, 9)),
      .error = input.ConsumeIntegral<uint8_t>(),
      .mode = input.ConsumeIntegral<uint16_t>(),
      .size = delta.hole + delta.data.size() + (rarely() ? input.ConsumeIntegral<int8_t>() : 0),
      .mtime_ns = rarely() ? input.ConsumeIntegral<int64_t>() : 0};
  return delta;
}

Status fuzz_rescue(const RescueOptions& options, FuzzedDataProvider input) {
  RescueReceiver receiver(options, "/sandbox");
  while (input.remaining_bytes() > 0) TRY(receiver.apply({fuzzed_delta(input)}));
  if (TRY(receiver.finish()).bytes > options.max_archive) std::abort();
  return {};
}

}  // namespace
}  // namespace hermitfs

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hermitfs;
  std::string folder = std::filesystem::temp_directory_path() / "rescue-fuzz-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr) std::abort();

  std::ignore =
      history::parse_manifest("hermitfs seed manifest 1\n" + std::string(data, data + size));
  const RescueOptions options{.archive_path = folder + "/work.tar.zst",
                              .max_content = 1 << 20,
                              .max_archive = 2000,
                              .keep_free = 0};
  if (fuzz_rescue(options, {data, size})) ::unlink(options.archive_path.c_str());
  // Nothing else may be left, and after a failure nothing at all.
  if (::rmdir(folder.c_str()) != 0) std::abort();
  return 0;
}
