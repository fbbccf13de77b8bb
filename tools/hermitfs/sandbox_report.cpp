#include "sandbox_report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/text.h"

namespace hermitfs {
namespace {

// The backends that take -o options of their own, as a list in a sentence.
std::string backends_with_mount_options() {
  std::vector<std::string_view> schemes;
  for (const BackendDescriptor& backend : backend_descriptors())
    if (backend.apply_mount_option) schemes.push_back(backend.scheme);
  return fmt::format("{}", fmt::join(schemes, " or "));
}

}  // namespace

void SourceArguments::declare(Arguments& arguments, const std::string& help) {
  arguments.operand("SOURCE", source_, help);
  arguments.option(
      "-o", "KEY=VALUE", mount_options_,
      fmt::format("An option for {}, such as port=2222", backends_with_mount_options()));
  flags_.declare(arguments);
}

Status SourceArguments::apply(Settings& settings) const {
  for (const std::string& option : mount_options_)
    if (!TRY(apply_backend_mount_option(settings, option)))
      return Error{EINVAL, fmt::format("-o {} is not an option for {}", printable(option),
                                       backends_with_mount_options())};
  TRY(flags_.apply(settings));
  return resolve_settings(settings, source_.value_or(""));
}

Result<Settings> SourceArguments::resolve() const {
  Settings settings;
  const Status applied = apply(settings);
  if (applied.code() == EINVAL) return usage_error(applied.error().message);
  TRY(applied);
  return settings;
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) fmt::print("{:<{}}  ", row[i], widths[i]);
    fmt::print("{}\n", row.back());
  }
}

void print_report(nlohmann::ordered_json report) {
  report["version"] = 1;
  fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace hermitfs
