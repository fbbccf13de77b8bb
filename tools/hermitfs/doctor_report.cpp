#include "doctor_report.h"

#include <nlohmann/json.hpp>
#include <regex>

#include "base/process.h"
#include "base/text.h"
#include "sandbox_report.h"

namespace hermitfs {
namespace {

constexpr std::string_view kSecretNames = "token|secret|passw|credential|key";
// Masking a shorter value, such as "1" or "true", would garble the report and protect nothing.
constexpr size_t kShortestSecret = 6;
// std::regex recurses on each character that it matches.
constexpr size_t kLongestDetail = 4096;

std::vector<std::string> secrets_in_environment() {
  const std::regex secret_name(std::string(kSecretNames), std::regex::icase);
  std::vector<std::string> secrets;
  for (const std::string& entry : current_environment()) {
    const std::string value = entry.substr(entry.find('=') + 1);
    if (std::regex_search(entry.substr(0, entry.find('=')), secret_name) && !value.starts_with('/'))
      secrets.push_back(value);
  }
  return secrets;
}

std::string mask_secrets(std::string text) {
  for (const std::string& secret : secrets_in_environment()) {
    if (secret.size() < kShortestSecret) continue;
    for (size_t at = text.find(secret); at != std::string::npos; at = text.find(secret, at + 1))
      text.replace(at, secret.size(), "***");
  }
  text.resize(std::min(text.size(), kLongestDetail));
  // A password in a URL; a value after a telling name, as in "token=..." or "Bearer ...".
  text = std::regex_replace(text, std::regex("(://[^/:@ ]*:)[^/ ]*@"), "$1***@");
  const std::regex named(
      "((?:" + std::string(kSecretNames) + R"()\w*(?:=|": ?")|bearer )[^\s&"']+)",
      std::regex::icase);
  return printable(std::regex_replace(text, named, "$1***"));
}

}  // namespace

bool DoctorReport::add(std::string_view name, const Result<std::string>& outcome, bool needed) {
  const char* verdict = outcome ? "ok" : needed ? "failed" : "unavailable";
  checks_.push_back({std::string(name), verdict, outcome ? *outcome : outcome.error().message});
  failed_ |= !outcome && needed;
  return static_cast<bool>(outcome);
}

void DoctorReport::print(bool json) const {
  nlohmann::ordered_json entries;
  std::vector<std::vector<std::string>> rows;
  for (const Check& check : checks_) {
    const std::string detail = mask_secrets(check.detail);
    entries.push_back({{"name", check.name}, {"verdict", check.verdict}, {"detail", detail}});
    rows.push_back({check.name, check.verdict == "failed" ? "FAILED" : check.verdict, detail});
  }
  if (json)
    print_report({{"ok", !failed_}, {"checks", entries}});
  else
    print_table(rows);
}

}  // namespace hermitfs
