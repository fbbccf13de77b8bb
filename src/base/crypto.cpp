#include "base/crypto.h"

#include <openssl/rand.h>
#include <openssl/sha.h>

#include <stdexcept>

#include "base/text.h"

namespace hermitfs {

std::string sha256(std::string_view bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

std::string sha256_hex(std::string_view bytes) { return to_hex(sha256(bytes)); }

std::string random_hex(size_t size) {
  std::string bytes(size, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(size)) != 1)
    throw std::runtime_error("OpenSSL has no source of random numbers");
  return to_hex(bytes);
}

uint64_t random_number() { return leading_number(random_hex(8), 16); }

}  // namespace hermitfs
