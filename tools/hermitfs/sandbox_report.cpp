#include "sandbox_report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/text.h"

namespace hermitfs {

void SourceArguments::declare(Arguments& arguments, const std::string& help) {
  arguments.operand("SOURCE", source_, help);
  arguments.option("-o", "KEY=VALUE", ssh_options_, "[ssh] An option for ssh, such as port=2222");
  flags_.declare(arguments);
}

Status SourceArguments::apply(Settings& settings) const {
  for (const std::string& option : ssh_options_)
    if (!TRY(apply_ssh_option(settings, option)))
      return Error{EINVAL, fmt::format("-o {} is not an option for ssh", printable(option))};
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
