#include "daemon/preflight.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <array>
#include <filesystem>

#include "base/mount_table.h"
#include "base/process.h"
#include "base/text.h"
#include "base/xdg.h"

namespace hermitfs {
namespace {

struct NamedFolder {
  std::string role;  // "the workspace"
  std::string path;  // resolved, as far as it exists
};

NamedFolder name_folder(std::string role, const std::string& path) {
  std::error_code failure;
  const std::string resolved = std::filesystem::weakly_canonical(path, failure);
  return {std::move(role), failure ? path : resolved};
}

// As folder_contains(), and also true where a bind mount gives `folder` another name.
bool contains_by_any_name(const std::string& folder, const std::string& path,
                          const MountTable& table) {
  if (folder_contains(folder, path)) return true;
  const auto is_in_mount = [&](const std::string& at) {
    const Result<Location> location = table.locate(at);
    return location && location->mount;
  };
  if (is_in_mount(folder)) return false;
  std::error_code ignored;
  for (std::filesystem::path above = path; above.has_relative_path(); above = above.parent_path())
    if (!is_in_mount(above) && std::filesystem::equivalent(above, folder, ignored)) return true;
  return false;
}

Status refuse_inside(const NamedFolder& inner, const NamedFolder& outer, const MountTable& table) {
  if (!contains_by_any_name(outer.path, inner.path, table)) return {};
  return Error{EINVAL, fmt::format("{} {} is inside {} {}; the two must not overlap", inner.role,
                                   printable(inner.path), outer.role, printable(outer.path))};
}

// What is copied to a sandbox must be a project, and not all that the user has.
Status refuse_home_folder(const NamedFolder& sent, const MountTable& table) {
  const NamedFolder home = name_folder("the home folder", TRY(home_folder()));
  if (!contains_by_any_name(sent.path, home.path, table)) return {};
  const char* what = sent.path == "/"         ? "is the root folder"
                     : sent.path == home.path ? "is the home folder"
                                              : "holds the home folder";
  return Error{EINVAL, fmt::format("{} {} {}; give a project's folder instead", sent.role,
                                   printable(sent.path), what)};
}

}  // namespace

Status check_overlaps(const MountRequest& request) {
  const MountTable table = TRY(MountTable::read());
  const NamedFolder mountpoint{"the mountpoint", request.mountpoint};
  const NamedFolder workspace{"the workspace", *request.settings.workspace};
  const NamedFolder agent_workspace{"the agent workspace", *request.settings.agent_workspace};
  const std::array own{name_folder("the state folder", TRY(state_home_path())),
                       name_folder("the cache folder", TRY(cache_home_path()))};

  for (const NamedFolder& sent : {workspace, agent_workspace}) {
    if (sent.path.empty()) continue;
    TRY(refuse_home_folder(sent, table));
    for (const NamedFolder& folder : own) TRY(refuse_inside(folder, sent, table));
  }
  if (!workspace.path.empty()) {
    TRY(refuse_inside(mountpoint, workspace, table));
    TRY(refuse_inside(workspace, mountpoint, table));
  }
  for (const NamedFolder& folder : own) TRY(refuse_inside(folder, mountpoint, table));
  return {};
}

Status check_fuse() {
  if (const UniqueFd device(::open("/dev/fuse", O_RDWR | O_CLOEXEC)); !device) {
    const int code = errno;
    const char* remedy = code == EACCES ? "give this user read and write access to it"
                                        : "run `modprobe fuse`, or start the container with "
                                          "--device /dev/fuse";
    return Error{code, os_error("cannot open /dev/fuse", code).message + "; " + remedy};
  }
  if (!find_program("fusermount3"))
    return Error{ENOENT, "fusermount3 is missing; install the fuse3 package"};
  return {};
}

}  // namespace hermitfs
