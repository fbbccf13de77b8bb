#include "sandbox/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "backends/backend.h"
#include "backends/setting_checks.h"
#include "base/text.h"
#include "sandbox/openclaw.h"

namespace hermitfs {
namespace {

const std::vector<Option>& all_options() {
  static const std::vector<Option> kAll = [] {
    std::vector<Option> all = common_options();
    for (const BackendDescriptor& backend : backend_descriptors())
      all.insert(all.end(), backend.options.begin(), backend.options.end());
    return all;
  }();
  return kAll;
}

// A flag that would do nothing is a mistake. A configuration file may well describe other backends.
Status refuse_foreign_flags(const Settings& settings) {
  const std::vector<Option> own = options_of(*settings.backend);
  for (const Option& option : all_options())
    if (const std::string origin = option.read(settings).origin;
        origin.starts_with('-') && std::ranges::count(own, option.name, &Option::name) == 0)
      return Error{EINVAL, fmt::format("{} does not apply to the {} backend", origin,
                                       settings.backend->scheme)};
  return {};
}

Result<bool> parse_source(const BackendDescriptor& backend, Settings& settings,
                          const std::string& source) {
  if (backend.parse_source) return backend.parse_source(settings, source);
  const std::string prefix = fmt::format("{}://", backend.scheme);
  if (!source.starts_with(prefix)) return false;
  if (source != prefix) settings.name.set(source.substr(prefix.size()), "SOURCE");
  return true;
}

}  // namespace

const Option* find_option(std::string_view name) {
  const auto found = std::ranges::find(all_options(), name, &Option::name);
  return found == all_options().end() ? nullptr : &*found;
}

Status apply_option(Settings& settings, std::string_view name, const std::string& text,
                    const std::string& origin) {
  for (const Option& option : all_options())
    if (option.name == name) TRY(option.apply(settings, text, origin));
  return {};
}

Result<bool> apply_backend_mount_option(Settings& settings, const std::string& option) {
  for (const BackendDescriptor& backend : backend_descriptors())
    if (backend.apply_mount_option && TRY(backend.apply_mount_option(settings, option)))
      return true;
  return false;
}

std::string source_syntax() {
  const auto forms =
      std::views::transform(backend_descriptors(), &BackendDescriptor::source_syntax);
  return fmt::format("{} or openclaw://AGENT[/SESSION]", fmt::join(forms, ", "));
}

Status apply_source(Settings& settings, const std::string& source) {
  if (const std::string_view scheme = "openclaw://"; source.starts_with(scheme))
    return apply_openclaw_source(settings, source.substr(scheme.size()));
  for (const BackendDescriptor& backend : backend_descriptors()) {
    if (!TRY(parse_source(backend, settings, source))) continue;
    settings.backend = &backend;
    settings.backend_origin = "SOURCE";
    return {};
  }
  return Error{EINVAL,
               fmt::format("'{}' is not a source; write {}", printable(source), source_syntax())};
}

Status resolve_settings(Settings& settings, const std::string& source) {
  if (!source.empty()) TRY(apply_source(settings, source));
  TRY(refuse_foreign_flags(settings));
  make_canonical(settings.workspace.value);
  make_canonical(settings.agent_workspace.value);
  if (*settings.agent_workspace == *settings.workspace) settings.agent_workspace = {};
  TRY(settings.backend->resolve(settings));

  if (*settings.mode == Mode::kRemote) return {};
  if (*settings.attach_only)
    return Error{EINVAL, "a sandbox that someone else made can be mounted in remote mode only"};
  if (settings.workspace->empty())
    return Error{EINVAL, "mirror mode needs the folder to mirror: give --workspace DIR"};
  return {};
}

}  // namespace hermitfs
