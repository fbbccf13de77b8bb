#include "backends/crabbox_program.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>
#include <regex>

#include "base/process.h"
#include "base/text.h"
#include "base/xdg.h"
#include "transport/cli_output.h"

namespace hermitfs {
namespace {

constexpr std::array kOldestCrabbox{0, 77, 0};

// A checkout beside ours, unless a stranger could have put it there.
std::optional<std::string> sibling_crabbox() {
  const Result<std::string> ours = own_path();
  if (!ours) return std::nullopt;
  const auto path = std::filesystem::path(*ours).parent_path().parent_path().parent_path() /
                    "crabbox" / "bin" / "crabbox";
  for (const auto& part : {path, path.parent_path(), path.parent_path().parent_path()})
    if (struct stat found{};
        ::lstat(part.c_str(), &found) != 0 || (found.st_uid != 0 && found.st_uid != ::geteuid()))
      return std::nullopt;
  return find_program(path);
}

Result<std::optional<std::string>> default_crabbox() {
  std::optional<std::string> own = sibling_crabbox();
  if (!own) own = find_program("crabbox");
  std::optional<std::string> installed = find_program(TRY(installed_crabbox_folder()) + "/crabbox");
  if (!installed) return own;
  return own && check_crabbox_version(*own) ? own : installed;
}

}  // namespace

Result<std::string> find_crabbox(const std::string& binary) {
  const std::optional<std::string> found =
      binary.empty() ? TRY(default_crabbox()) : find_program(binary);
  if (found) return *found;
  return Error{ENOENT, fmt::format("cannot find the program {}; {}",
                                   binary.empty() ? "crabbox" : printable(binary),
                                   crabbox_upgrade_advice(binary))};
}

Result<std::string> installed_crabbox_folder() { return TRY(state_home_path()) + "/tools/crabbox"; }

Result<std::string> check_crabbox_version(const std::string& program) {
  const ProgramResult answer =
      TRY(run_program({.argv = {program, "--version"}, .folder = "/"}, {.timeout = 30s}));
  if (answer.status != 0)
    return Error{ENOEXEC, fmt::format("`{} --version` exited with {}: {}", printable(program),
                                      answer.status, one_line(answer.err))};
  const std::string version = one_line(answer.out);
  // A build from a checkout has no number, and is taken to be new.
  std::smatch parts;
  if (std::regex_search(version, parts, std::regex(R"((\d{1,9})\.(\d{1,9})\.(\d{1,9}))")) &&
      std::array{std::stoi(parts[1]), std::stoi(parts[2]), std::stoi(parts[3])} < kOldestCrabbox)
    return Error{ENOTSUP, fmt::format("{} is version {}, and hermitfs needs {} or later",
                                      printable(program), version, fmt::join(kOldestCrabbox, "."))};
  return version;
}

std::string crabbox_upgrade_advice(const std::string& binary) {
  return fmt::format("get Crabbox {} or later, or let `hermitfs doctor --fix` install it{}",
                     fmt::join(kOldestCrabbox, "."),
                     binary.empty() ? "" : " and name that one with --binary");
}

}  // namespace hermitfs
