#include "backends/setting_checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <regex>

#include "base/text.h"

namespace hermitfs {

bool matches_regex(const std::string& text, const char* pattern) {
  // std::regex recurses for each character, and no name or duration is longer than this.
  return text.size() <= 255 && std::regex_match(text, std::regex(pattern));
}

Error invalid_setting(const Settings::Text& setting, std::string_view problem) {
  return {EINVAL, fmt::format("{}: '{}' {}", setting.given() ? setting.origin : "SOURCE",
                              printable(*setting), problem)};
}

std::string normal_path(const std::string& path) {
  std::string normal = std::filesystem::path(path).lexically_normal();
  if (normal.size() > 1 && normal.ends_with('/')) normal.pop_back();
  return normal.empty() ? "." : normal;
}

void make_absolute(std::string& path) {
  std::error_code ignored;
  if (!path.empty()) path = normal_path(std::filesystem::absolute(path, ignored));
}

void make_program_absolute(std::string& program) {
  if (program.find('/') != std::string::npos) make_absolute(program);
}

void make_canonical(std::string& path) {
  if (path.empty()) return;
  std::error_code failure;
  const std::filesystem::path real = std::filesystem::canonical(path, failure);
  if (failure)
    make_absolute(path);
  else
    path = real;
}

std::string project_folder(const Settings& settings) {
  std::string folder = settings.workspace->empty() ? "." : *settings.workspace;
  make_canonical(folder);
  return folder;
}

Status require_below(Settings::Text& folder, const std::vector<std::string>& tops) {
  const std::string normal = normal_path(*folder);
  for (const std::string& top : tops) {
    if (!folder_contains(top, normal)) continue;
    folder.value = normal;
    return {};
  }
  return invalid_setting(
      folder, printable(fmt::format("must be an absolute path under {}", fmt::join(tops, " or "))));
}

void normalize_remote_path(std::string& path) {
  if ((path + "/").starts_with("~/")) path[0] = '.';
  path = normal_path(path);
  if ((path + "/").starts_with("~/")) path.insert(0, "./");  // a folder named ~
}

bool is_name_character(unsigned char c) {
  return (c < 0x80 && std::isalnum(c) != 0) || c == '.' || c == '_' || c == '-';
}

Status check_sandbox_name(const Settings::Text& name) {
  if (!name->empty() && name->size() <= 100 && std::ranges::all_of(*name, is_name_character) &&
      name->find_first_of(".-") != 0)
    return {};
  return invalid_setting(name,
                         "is not a sandbox's name: use 1 to 100 letters, digits, '.', '_' and '-', "
                         "and start with neither '.' nor '-'");
}

}  // namespace hermitfs
