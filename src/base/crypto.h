#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace hermitfs {

// The 32 bytes of the digest.
std::string sha256(std::string_view bytes);
std::string sha256_hex(std::string_view bytes);

// `size` random bytes, as twice as many digits.
std::string random_hex(size_t size);
uint64_t random_number();

}  // namespace hermitfs
