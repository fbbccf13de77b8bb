// The input is what an agent sends. It is read both as short messages, each behind a kind and a
// length byte, and as a stream of frames. All that decodes is applied to the host's caches.

#include <sys/mman.h>

#include <cstdlib>

#include "base/io.h"
#include "base/text.h"
#include "policy/symlink_rule.h"
#include "remotefs/remote_state.h"
#include "wire/frame.h"

namespace hermitfs {
namespace {

void apply_payload(CacheUpdater& updater, unsigned kind, std::string_view payload) {
  switch (kind % 7) {
    case 0:
      if (const auto event = decode<msg::Changes>(payload)) std::ignore = updater.apply(*event);
      break;
    case 1:
      if (const auto page = decode<msg::Listing>(payload)) std::ignore = updater.apply(*page);
      break;
    case 2:
      if (const auto effects = decode<msg::Effects>(payload)) updater.apply(*effects);
      break;
    case 3:
      if (const auto reply = decode<msg::Prefetch::Reply>(payload))
        for (const msg::Block& block : *reply) updater.apply_block(block, 0);
      break;
    case 4:
      if (const auto welcome = decode<msg::Welcome>(payload))
        if (!decode<msg::Welcome>(encode(*welcome))) std::abort();
      break;
    case 6:
      if (const auto moved = decode<msg::FolderMoved>(payload)) std::ignore = updater.apply(*moved);
      break;
    default:
      if (const auto xattrs = decode<Xattrs>(payload)) std::ignore = check_xattrs(*xattrs);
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
  RemoteState state(link, "");
  const StateLock lock(state);
  state.updater.begin_listing();
  for (std::string_view rest = input; rest.size() >= 2;) {
    const std::string_view payload = rest.substr(2, static_cast<uint8_t>(rest[1]));
    apply_payload(state.updater, static_cast<uint8_t>(rest[0]), payload);
    rest.remove_prefix(2 + payload.size());
  }

  const UniqueFd stream(::memfd_create("stream", 0));
  if (!write_at(stream.get(), 0, input)) std::abort();
  for (FrameReader reader; reader.fill(stream.get());)
    for (auto frame = reader.next(); frame && *frame; frame = reader.next())
      apply_payload(state.updater, (*frame)->method, (*frame)->payload);

  for (std::vector<RelPath> left(1); !left.empty();) {
    const RelPath path = std::move(left.back());
    left.pop_back();
    const InodeTable::Folder* folder = state.inodes.listing(path);
    if (folder == nullptr) continue;
    for (const auto& [name, number] : folder->entries) {
      if (!RelPath::check_name(name) || state.inodes.confirmed(number) == nullptr) std::abort();
      if (const auto child = path.child(name)) left.push_back(*child);
    }
  }
  return 0;
}
