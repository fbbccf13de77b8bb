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

// The digest of a file's content, which comes in pieces. Up to 64 MiB it is Digest::of() the whole.
// Past that, aligned blocks of zeros count by their place and length alone, so a hole of any size
// costs nothing, and has the same digest as the zeros that it stands for.
class Hasher {
 public:
  Hasher();
  void add(std::string_view bytes);
  void add_zeros(uint64_t count);
  // Of all that was added so far. More may follow.
  Digest digest() const;

 private:
  void hash(std::string_view bytes);
  bool may_skip_zeros() const;
  void end_zeros();

  std::shared_ptr<XXH3_state_s> state_;
  uint64_t size_ = 0;
  uint64_t zeros_ = 0;  // the trailing run of zeros, which starts on a block and is not hashed
  Digest skipped_;      // a digest of the offsets and lengths of earlier runs
};

bool is_all_zeros(std::string_view bytes);

}  // namespace hermitfs
