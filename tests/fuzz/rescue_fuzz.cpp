// The input is tried as a seed's manifest, and spelled out into a lying agent's pieces.

#include <fuzzer/FuzzedDataProvider.h>
#include <sys/mman.h>

#include <cstdlib>
#include <filesystem>

#include "base/io.h"
#include "remote/rescue_receiver.h"

namespace hermitfs {
namespace {

// Mostly well formed, or the fuzzer would hardly ever get past the first check.
Piece fuzzed_piece(FuzzedDataProvider& input) {
  const auto rarely = [&] { return input.ConsumeIntegral<uint8_t>() > 240; };
  Piece piece;
  if (const auto path = RelPath::parse(input.ConsumeRandomLengthString(12))) piece.path = *path;
  piece.mode = input.PickValueInArray<uint32_t>({S_IFREG | 06777, S_IFDIR, S_IFLNK, S_IFCHR});
  if (!S_ISDIR(piece.mode) || rarely()) piece.data = input.ConsumeRandomLengthString(12);
  piece.offset = rarely() ? input.ConsumeIntegral<uint8_t>() : 0;
  piece.size = piece.offset + piece.data.size() + (rarely() ? input.ConsumeIntegral<int8_t>() : 0);
  piece.mtime_ns = rarely() ? input.ConsumeIntegral<int64_t>() : 0;
  piece.problem = rarely() ? input.ConsumeIntegral<int>() : 0;
  piece.unchanged = rarely();
  return piece;
}

Status fuzz_rescue(const RescueOptions& options, FuzzedDataProvider input) {
  RescueReceiver receiver(options, ManifestReader(options.manifest_path), "/sandbox");
  while (input.remaining_bytes() > 0) TRY(receiver.add(fuzzed_piece(input)));
  if (TRY(receiver.finish()).bytes > options.max_archive) std::abort();
  return {};
}

}  // namespace
}  // namespace hermitfs

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hermitfs;
  const UniqueFd manifest(::memfd_create("manifest", 0));
  std::ignore =
      write_all(manifest.get(), "hermitfs seed manifest 1\n" + std::string(data, data + size));
  std::string folder = std::filesystem::temp_directory_path() / "rescue-fuzz-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr) std::abort();

  const RescueOptions options{.manifest_path = proc_path(manifest.get()),
                              .archive_path = folder + "/work.tar.zst",
                              .max_content = 1 << 20,
                              .max_archive = 2000,
                              .keep_free = 0};
  if (fuzz_rescue(options, {data, size})) ::unlink(options.archive_path.c_str());
  // Nothing else may be left, and after a failure nothing at all.
  if (::rmdir(folder.c_str()) != 0) std::abort();
  return 0;
}
