#pragma once

// Reading a file of any size in bounded memory.

#include <functional>
#include <string_view>

#include "base/digest.h"
#include "base/result.h"

namespace hermitfs {

// Hands on `length` bytes of `fd`, or as many as there are. It can be interrupted.
Status for_each_block(int fd, uint64_t offset, uint64_t length,
                      const std::function<Status(std::string_view)>& take);
Result<Digest> digest_file(int fd, uint64_t length);

}  // namespace hermitfs
