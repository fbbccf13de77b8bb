#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/fields.h"

struct XXH3_state_s;

namespace hermitfs {

// XXH3-128. It finds changes, and is no defence against someone who wants a collision.
struct Digest {
  uint64_t high = 0;
  uint64_t low = 0;
  HERMITFS_FIELDS(high, low)

  static Digest of(std::string_view bytes);
  std::string hex() const;
  auto operator<=>(const Digest&) const = default;
};

// The digest of bytes that come in pieces.
class Hasher {
 public:
  Hasher();
  void add(std::string_view bytes);
  Digest digest() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace hermitfs
