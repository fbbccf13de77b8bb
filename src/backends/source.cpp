#include "backends/source.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "sandbox/openclaw.h"

namespace hermitfs {
namespace {

constexpr const char* kFromSource = "SOURCE";

// The first colon outside the brackets of an IPv6 address.
size_t colon_after_host(std::string_view text) {
  const size_t first = text.find_first_of("[:");
  if (first == std::string_view::npos || text[first] == ':') return first;
  return text.find(':', text.find(']', first));
}

Status apply_ssh_place(Settings& settings, std::string target, const std::string& path) {
  std::erase_if(target, [](char c) { return c == '[' || c == ']'; });
  settings.backend.set(BackendKind::kSsh, kFromSource);
  settings.ssh.target.set(std::move(target), kFromSource);
  if (path.empty()) return {};
  if (settings.remote_dir.given() && *settings.remote_dir != path)
    return Error{EINVAL, "SOURCE names a folder already; leave out " + settings.remote_dir.origin};
  settings.remote_dir.set(path, kFromSource);
  return {};
}

// [user@]host[:port][/path], where /~/path is below the home folder.
Status apply_ssh_url(Settings& settings, const std::string& rest) {
  const size_t slash = std::min(rest.find('/'), rest.size());
  const std::string authority = rest.substr(0, slash);
  const size_t colon = colon_after_host(authority);
  if (colon != std::string::npos) settings.ssh.port.set(authority.substr(colon + 1), kFromSource);
  const std::string path = rest.substr(slash);
  const bool below_home = (path + "/").starts_with("/~/");
  return apply_ssh_place(settings, authority.substr(0, colon), path.substr(below_home ? 1 : 0));
}

}  // namespace

Status apply_source(Settings& settings, const std::string& source) {
  using enum BackendKind;
  if (const std::string_view scheme = "openclaw://"; source.starts_with(scheme))
    return apply_openclaw_source(settings, source.substr(scheme.size()));
  for (const BackendKind backend : {kLocal, kSsh, kOpenShell, kCrabbox}) {
    const std::string scheme = fmt::format("{}://", name_of(backend));
    if (!source.starts_with(scheme)) continue;
    const std::string rest = source.substr(scheme.size());
    if (backend == kSsh) return apply_ssh_url(settings, rest);
    settings.backend.set(backend, kFromSource);
    if (!rest.empty()) settings.name.set(rest, kFromSource);
    return {};
  }
  const size_t colon = colon_after_host(source);
  if (colon == std::string::npos || source.find('/') < colon ||
      source.compare(colon, 3, "://") == 0)
    return Error{EINVAL, fmt::format("'{}' is not a source; write [user@]host:path, "
                                     "ssh://[user@]host[:port]/path, local://NAME, "
                                     "openshell://NAME, crabbox://NAME or openclaw://AGENT",
                                     printable(source))};
  return apply_ssh_place(settings, source.substr(0, colon), source.substr(colon + 1));
}

std::string Settings::source() const {
  if (*backend != BackendKind::kSsh) return fmt::format("{}://{}", name_of(*backend), *name);
  std::string target = *ssh.target;
  if (target.find(':') != std::string::npos) target.insert(target.rfind('@') + 1, "[") += "]";
  if (ssh.port->empty()) return fmt::format("{}:{}", target, *remote_dir);
  return fmt::format("ssh://{}:{}{}{}", target, *ssh.port,
                     remote_dir->starts_with('/') ? "" : "/~/", *remote_dir);
}

}  // namespace hermitfs
