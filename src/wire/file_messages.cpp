#include "wire/file_messages.h"

#include "base/codec.h"
#include "base/digest.h"

namespace hermitfs {

uint64_t fingerprint(Entry entry) {
  entry.attr.atime_ns = 0;
  entry.attr.blocks = 0;
  return Digest::of(encode(entry)).low;
}

}  // namespace hermitfs
