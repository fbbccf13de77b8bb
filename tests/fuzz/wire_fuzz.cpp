// The input is what an agent sends. It is read both as short messages, each behind a kind and a
// length byte, and as a stream of frames. All that decodes is applied to the host's caches.

#include <sys/mman.h>

#include <cstdlib>

#include "base/io.h"
#include "base/text.h"
#include "policy/symlink_rule.h"
#include "remotefs/sandbox_image.h"
#include "wire/frame.h"

namespace hermitfs {
namespace {

void apply_payload(SandboxImage& image, unsigned kind, std::string_view payload) {
  switch (kind % 6) {
    case 0:
      if (const auto event = decode<msg::Changes>(payload)) std::ignore = image.apply(*event);
      break;
    case 1:
      if (const auto page = decode<msg::Listing>(payload)) std::ignore = image.apply(*page);
      break;
    case 2:
      if (const auto effects = decode<msg::Effects>(payload)) image.apply(*effects);
      break;
    case 3:
      if (const auto reply = decode<msg::Fetch::Reply>(payload))
        for (const msg::Piece& piece : reply->pieces) image.apply(piece, 0, true);
      break;
    case 4:
      if (const auto welcome = decode<msg::Welcome>(payload))
        if (!decode<msg::Welcome>(encode(*welcome))) std::abort();
      break;
    default:
      if (printable(payload).find('\x1b') != std::string::npos) std::abort();
      if (const auto target = contained_target({}, payload, "/sandbox"))
        if (target->starts_with('/') || target->starts_with("../")) std::abort();
  }
}

}  // namespace
}  // namespace hermitfs

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hermitfs;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  Link link({});
  SandboxImage image(link, "");
  image.begin_listing();
  for (std::string_view rest = input; rest.size() >= 2;) {
    const std::string_view payload = rest.substr(2, static_cast<uint8_t>(rest[1]));
    apply_payload(image, static_cast<uint8_t>(rest[0]), payload);
    rest.remove_prefix(2 + payload.size());
  }

  const UniqueFd stream(::memfd_create("stream", 0));
  if (!write_at(stream.get(), 0, input)) std::abort();
  for (FrameReader reader; reader.fill(stream.get());)
    for (auto frame = reader.next(); frame && *frame; frame = reader.next())
      apply_payload(image, (*frame)->method, (*frame)->payload);

  for (const auto& [path, folder] : image.listings.folders())
    for (const auto& [name, attr] : folder.entries)
      if (!RelPath::check_name(name)) std::abort();
  return 0;
}
