#pragma once

// What `list`, `explain`, `recreate`, `prune` and `doctor` share.

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "sandbox/registry.h"
#include "settings_flags.h"

namespace hermitfs {

// SOURCE, and the flags that go with it in `mount`.
class SourceArguments {
 public:
  void declare(Arguments& arguments, const std::string& help);
  bool given() const { return source_.has_value(); }
  std::string text_or(const char* otherwise) const { return source_.value_or(otherwise); }
  void set(std::string source) { source_ = std::move(source); }
  Result<Settings> resolve() const;

 private:
  Status apply(Settings& settings) const;

  std::optional<std::string> source_;
  std::vector<std::string> mount_options_;
  SettingsFlags flags_;
};

// Rows of printable cells, in aligned columns.
void print_table(const std::vector<std::vector<std::string>>& rows);

// With the version of the format.
void print_report(nlohmann::ordered_json report);

}  // namespace hermitfs
