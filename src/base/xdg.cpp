#include "base/xdg.h"

#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// A relative value is ignored, as the XDG specification asks.
Result<std::string> xdg_folder(const char* variable, const char* below_home) {
  const char* value = std::getenv(variable);
  std::filesystem::path base = value != nullptr ? value : "";
  if (!base.is_absolute()) base = std::filesystem::path(TRY(home_folder())) / below_home;
  return (base / "hermitfs").lexically_normal().string();
}

Result<std::string> private_folder_in(const std::string& top, const std::string& below) {
  TRY(make_private_folder(top));
  if (below.empty()) return top;
  TRY(make_private_folder(top + "/" + below));
  return top + "/" + below;
}

}  // namespace

Result<std::string> home_folder() {
  if (const char* home = std::getenv("HOME"); home != nullptr && home[0] == '/')
    return std::string(home);
  passwd account{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  ::getpwuid_r(::geteuid(), &account, strings.data(), strings.size(), &found);
  if (found == nullptr) return Error{ENOENT, "this user has no home folder; set HOME"};
  return std::string(account.pw_dir);
}

Result<std::string> state_home_path() { return xdg_folder("XDG_STATE_HOME", ".local/state"); }

Result<std::string> cache_home_path() { return xdg_folder("XDG_CACHE_HOME", ".cache"); }

Result<std::string> state_home(const std::string& below) {
  return private_folder_in(TRY(state_home_path()), below);
}

Result<std::string> cache_home(const std::string& below) {
  return private_folder_in(TRY(cache_home_path()), below);
}

Status make_private_folder(const std::string& path) {
  TRY(make_folders(path));
  const std::string shown = printable(path);
  struct stat found {};
  TRY(check_call(::stat(path.c_str(), &found), shown));
  if (!S_ISDIR(found.st_mode)) return Error{ENOTDIR, shown + " is not a folder; move it away"};
  if (found.st_uid != ::geteuid())
    return Error{EACCES, shown + " belongs to another user; set XDG_STATE_HOME and " +
                             "XDG_CACHE_HOME to folders of your own"};
  if ((found.st_mode & 0777) != 0700) TRY(check_call(::chmod(path.c_str(), 0700), shown));
  return {};
}

}  // namespace hermitfs
