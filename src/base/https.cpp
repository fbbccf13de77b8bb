// libcurl is loaded on first use. Linked in, it would bring some thirty libraries to the start of
// every `exec`.

#include "base/https.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <array>
#include <memory>

#include "base/interrupt.h"
#include "base/shared_library.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr long kMaxRedirects = 10;
constexpr long kStallSeconds = 30;

struct CurlLibrary {
  SharedLibrary library{"libcurl.so.4"};
  decltype(&curl_easy_init) init = library.find<decltype(init)>("curl_easy_init");
  decltype(&curl_easy_setopt) setopt = library.find<decltype(setopt)>("curl_easy_setopt");
  decltype(&curl_easy_perform) perform = library.find<decltype(perform)>("curl_easy_perform");
  decltype(&curl_easy_cleanup) cleanup = library.find<decltype(cleanup)>("curl_easy_cleanup");

  static Result<CurlLibrary> load() {
    CurlLibrary curl;
    if (curl.library.is_whole()) return curl;
    return Error{ENOENT, "libcurl.so.4 cannot be loaded; install the libcurl4 package"};
  }
};

struct HttpsTransfer {
  size_t limit;
  const DownloadProgress& progress;
  std::string body;
  bool too_large = false;

  static size_t receive(char* data, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<HttpsTransfer*>(self);
    transfer.too_large = size > transfer.limit - transfer.body.size();
    if (transfer.too_large) return 0;
    transfer.body.append(data, size);
    return size;
  }

  static int advance(void* self, curl_off_t total, curl_off_t done, curl_off_t /*to_send*/,
                     curl_off_t /*sent*/) {
    static_cast<HttpsTransfer*>(self)->progress(done, total);
    return InterruptScope::interrupted() ? 1 : 0;
  }
};

}  // namespace

Result<std::string> https_get(const std::string& url, size_t limit,
                              const DownloadProgress& progress) {
  const CurlLibrary curl = TRY(CurlLibrary::load());
  HttpsTransfer transfer{limit, progress};
  std::array<char, CURL_ERROR_SIZE> reason{};
  const std::unique_ptr<CURL, decltype(curl.cleanup)> handle(curl.init(), curl.cleanup);
  if (!handle) return Error{ENOMEM, "libcurl cannot start"};

  bool accepted = true;
  const auto set = [&](CURLoption option, auto value) {
    accepted &= curl.setopt(handle.get(), option, value) == CURLE_OK;
  };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_PROTOCOLS_STR, "https");  // for redirects too
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, kMaxRedirects);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_MAXFILESIZE_LARGE, static_cast<curl_off_t>(limit));
  set(CURLOPT_CONNECTTIMEOUT, kStallSeconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1024L);
  set(CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_USERAGENT, "hermitfs/" HERMITFS_VERSION);
  set(CURLOPT_ERRORBUFFER, reason.data());
  set(CURLOPT_WRITEFUNCTION, &HttpsTransfer::receive);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, &HttpsTransfer::advance);
  set(CURLOPT_XFERINFODATA, &transfer);
  if (const char* file = std::getenv("SSL_CERT_FILE"); file != nullptr && *file != '\0')
    set(CURLOPT_CAINFO, file);
  if (!accepted) return Error{ENOTSUP, "this libcurl is too old; 7.85 or later is needed"};

  const CURLcode outcome = curl.perform(handle.get());
  if (outcome == CURLE_OK) return std::move(transfer.body);
  TRY(InterruptScope::check());
  if (transfer.too_large || outcome == CURLE_FILESIZE_EXCEEDED)
    return Error{EFBIG, fmt::format("it is over the limit of {} MiB", limit >> 20)};
  if (outcome == CURLE_UNSUPPORTED_PROTOCOL)
    return Error{EPROTONOSUPPORT, "it is, or redirects to, an address that is not HTTPS"};
  return Error{EIO, printable(reason.data())};
}

}  // namespace hermitfs
