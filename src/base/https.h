#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "base/result.h"

namespace hermitfs {

// Takes the bytes received so far, and in all; 0 if the server does not say.
using DownloadProgress = std::function<void(uint64_t done, uint64_t total)>;

// The body at an https:// URL; redirects must stay on HTTPS. EFBIG as soon as it is known to be
// over `limit` bytes. It honours https_proxy and no_proxy, and trusts the system's authorities, or
// those in $SSL_CERT_FILE. An InterruptScope ends it early.
Result<std::string> https_get(const std::string& url, size_t limit,
                              const DownloadProgress& progress);

}  // namespace hermitfs
