#include "daemon/mount_request.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace hermitfs {
namespace {

using namespace std::string_view_literals;

constexpr std::array kPassedToFuse = {"allow_other"sv, "allow_root"sv, "atime"sv, "noatime"sv};

// These options ask for what hermitfs does anyway, or are meant for mount(8).
// clang-format off
constexpr std::array kWithoutEffect = {
    "nosuid"sv, "nodev"sv, "default_permissions"sv, "async"sv, "relatime"sv, "nodiratime"sv,
    "reconnect"sv, "idmap=user"sv, "transform_symlinks"sv, "cache=yes"sv, "dir_cache=yes"sv,
    "kernel_cache"sv, "auto_cache"sv, "nonempty"sv,
    "defaults"sv, "auto"sv, "noauto"sv, "user"sv, "users"sv, "nouser"sv, "nofail"sv, "_netdev"sv,
};
// clang-format on
constexpr std::array kPrefixesWithoutEffect = {"x-"sv, "X-"sv, "comment="sv, "user="sv};

struct RefusedOption {
  std::string_view name;
  std::string_view why;
};
constexpr std::array<RefusedOption, 6> kRefusedOptions = {{
    {"suid", "a sandbox's files never get set-id powers on the host"},
    {"dev", "a sandbox's device files never work on the host"},
    {"auto_unmount", "later writes would land in the bare folder and look stored"},
    {"follow_symlinks", "links are shown as links, and only those that stay inside"},
    {"uid", "files always show as the mounting user's"},
    {"gid", "files always show as the mounting user's"},
}};

std::vector<std::string> split_mount_options(const std::string& text) {
  std::vector<std::string> options(1);
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == ',')
      options.emplace_back();
    else
      options.back() += text[text.compare(i, 2, "\\,") == 0 ? ++i : i];
  }
  std::erase(options, "");
  return options;
}

// One of the flags in the table of options, with '_' or '-' between its words. False for any other.
Result<bool> apply_flag_as_option(Settings& settings, const std::string& option) {
  const size_t equals = option.find('=');
  const bool has_value = equals != std::string::npos;
  const std::string origin = "-o " + printable(option.substr(0, equals));
  std::string name = option.substr(0, equals);
  std::ranges::replace(name, '_', '-');
  const Option* flag = find_option(name);
  const bool negated = !flag && name.starts_with("no-");
  if (negated) flag = find_option(name.substr(3));
  const bool is_switch = flag && flag->kind == Option::Kind::kSwitch;
  if (!flag || (negated && !is_switch)) return false;
  if (is_switch == has_value)
    return Error{EINVAL, origin + (is_switch ? " takes no value" : " needs a value")};
  const std::string switched = negated ? "false" : "true";
  TRY(apply_option(settings, flag->name, is_switch ? switched : option.substr(equals + 1), origin));
  return true;
}

bool is_without_effect(const MountRequest& request, const std::string& option) {
  // mount.fuse3 adds these two unasked when root runs it.
  if (request.from_mount_helper && (option == "suid" || option == "dev")) return true;
  return std::ranges::count(kWithoutEffect, option) > 0 ||
         std::ranges::any_of(kPrefixesWithoutEffect,
                             [&](std::string_view prefix) { return option.starts_with(prefix); });
}

Error refuse_mount_option(const std::string& option) {
  const std::string name = option.substr(0, option.find('='));
  const auto* refused = std::ranges::find(kRefusedOptions, name, &RefusedOption::name);
  if (refused != kRefusedOptions.end())
    return {EINVAL, "-o " + name + " is not offered: " + std::string(refused->why)};
  return {EINVAL, "unknown mount option '" + printable(option) + "'"};
}

Status apply_mount_option(MountRequest& request, const std::string& option) {
  if (option == "ro" || option == "rw") {
    // mount(8) says "rw" unasked, which must not lift a read-only setting from elsewhere.
    if (option == "ro") request.settings.read_only.set(true, "-o ro");
  } else if (option == "exec" || option == "noexec") {
    request.executable = option == "exec";
  } else if (option == "trust_git" || option == "trust-git") {
    request.trust_git = true;
  } else if (option == "agent_writes" || option == "agent-writes") {
    request.agent_writes = true;
  } else if (option == "adopt" || option == "no_adopt" || option == "no-adopt") {
    request.start.adopt = option == "adopt";
  } else if (option.starts_with("restore=")) {
    request.start.restore = option.substr(option.find('=') + 1);
  } else if (option.starts_with("undo_quota=") || option.starts_with("undo-quota=")) {
    request.undo_quota = TRY(parse_undo_quota(option.substr(option.find('=') + 1)));
  } else if (std::ranges::count(kPassedToFuse, option) > 0) {
    request.fuse_options.push_back(option);
  } else if (!is_without_effect(request, option) &&
             !TRY(apply_backend_mount_option(request.settings, option)) &&
             !TRY(apply_flag_as_option(request.settings, option))) {
    return refuse_mount_option(option);
  }
  return {};
}

}  // namespace

Result<uint64_t> parse_undo_quota(const std::string& text) {
  const uint64_t mebibytes = parse_number(text).value_or(0);
  if (mebibytes == 0 || mebibytes > UINT32_MAX)
    return Error{EINVAL, "--undo-quota takes a whole number of MiB, 1 or more"};
  return mebibytes << 20;
}

Status apply_mount_options(MountRequest& request, const std::string& text) {
  for (const std::string& option : split_mount_options(text))
    TRY(apply_mount_option(request, option));
  return {};
}

}  // namespace hermitfs
