#include "explain_paths.h"

#include <fmt/format.h>

#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/mount_table.h"
#include "base/text.h"
#include "command.h"
#include "policy/workspace_rules.h"
#include "sandbox/locks.h"
#include "sandbox/recorded_settings.h"

namespace hermitfs {
namespace {

// In the order of Crossing.
struct CrossingName {
  const char* key;
  const char* effect;
};
constexpr std::array<CrossingName, 4> kCrossingNames{
    {{"free", "crosses both ways"},
     {"held", "goes up, and is held on the way down"},
     {"protected", "goes up, and never comes down"},
     {"own", "is each side's own"}}};

std::optional<RelPath> place_below(const std::string& top, const std::string& path) {
  if (top.empty() || !folder_contains(top, path)) return std::nullopt;
  const auto inside = RelPath::parse(path.substr(std::min(path.size(), top.size() + 1)));
  return inside ? std::optional(*inside) : std::nullopt;
}

// As realpath, for a path whose end may be missing.
Result<std::string> resolve_path(const MountTable& mounts, const std::filesystem::path& path) {
  const Result<Location> found = mounts.locate(path);
  if (found) return found->path;
  if (!path.has_relative_path()) return found.error();
  const std::filesystem::path folder = TRY(resolve_path(mounts, path.parent_path()));
  return path.has_filename() ? (folder / path.filename()).native() : folder.native();
}

std::string why_free(const Rules& rules, const RelPath& path, Rules::EntryType type) {
  const Rules::Exemption exemption = rules.exemption(path, type);
  if (exemption.allowed_line != 0)
    return fmt::format("line {} of .hermitignore allows it", exemption.allowed_line);
  return exemption.tracked ? "git tracks it, or a path in it" : "no rule matches it";
}

}  // namespace

Result<PathLocation> PathLocation::top_of(const SandboxRecord& record) {
  const Settings settings = TRY(recorded_settings(record));
  return PathLocation{record,
                      record.seeded_from.empty() ? *settings.workspace : record.seeded_from};
}

// A mount goes before a workspace, and a mounted sandbox before another.
Result<PathLocation> PathLocation::of(const std::string& path, Registry& registry) {
  std::error_code no_folder;
  const MountTable mounts = TRY(MountTable::read());
  const std::string real = TRY(resolve_path(mounts, std::filesystem::absolute(path, no_folder)));
  PathLocation best{.workspace = real};
  for (const SandboxRecord& record : TRY(registry.all())) {
    PathLocation place = TRY(top_of(record));
    const std::vector<std::string> mountpoints = TRY(mountpoints_of(record));
    for (const std::string& mountpoint : mountpoints)
      if (const auto inside = place_below(mountpoint, real))
        return PathLocation{record, place.workspace, *inside};
    if (const auto inside = place_below(place.workspace, real);
        inside && (!best.record || !mountpoints.empty()))
      best = {record, place.workspace, *inside};
  }
  return best;
}

Result<nlohmann::ordered_json> explain_paths(const PathLocation& place,
                                             const std::vector<std::string>& paths) {
  const std::filesystem::path workspace = place.workspace;
  bool root_is_home = false;
  if (place.record) {
    const std::string folder = *TRY(recorded_settings(*place.record)).remote_dir;
    root_is_home = folder.empty() || folder == ".";
  }
  const Rules rules = workspace.empty()
                          ? TRY(Rules::compile({.root_is_home = root_is_home}))
                          : TRY(WorkspaceRules(workspace, root_is_home).current_on_host());
  const auto status_of = [&](const std::filesystem::path& path) {
    std::error_code missing;
    return workspace.empty() ? std::filesystem::file_status()
                             : std::filesystem::symlink_status(workspace / path, missing);
  };
  const auto is_git = [&](const RelPath& folder) {
    GitShape shape;
    for (const char* name : {"HEAD", "objects", "refs", "commondir"})
      if (exists(status_of(std::filesystem::path(folder.str()) / name))) shape.add_name(name);
    return shape.is_git();
  };

  nlohmann::ordered_json explained = nlohmann::ordered_json::array();
  for (const std::string& given : paths) {
    const std::optional<RelPath> path = given.starts_with('/')
                                            ? place_below(workspace, given)
                                            : link_destination(TRY(place.inside.child("x")), given);
    if (!path) return usage_error(printable(given) + " lies outside the workspace");
    const std::filesystem::file_status status = status_of(path->str());
    const Rules::EntryType type = given.ends_with('/') || is_directory(status)
                                      ? Rules::EntryType::kFolder
                                  : is_symlink(status) ? Rules::EntryType::kSymlink
                                                       : Rules::EntryType::kFile;
    const Verdict verdict = rules.judge(*path, type, is_git);
    const LeftOut left = explain(*path, verdict);
    const CrossingName& name = kCrossingNames.at(static_cast<size_t>(verdict.crossing));
    const bool is_free = verdict.comes_down();
    explained.push_back(
        {{"path", path->is_root() ? "." : printable(path->str())},
         {"class", name.key},
         {"effect", name.effect},
         {"folder", text_or_null(is_free || left.path == *path ? "" : left.path.str())},
         {"reason", is_free ? why_free(rules, *path, type) : left.why},
         {"allow", text_or_null(left.allow)}});
  }
  return explained;
}

void print_explained_paths(const nlohmann::ordered_json& paths) {
  for (const nlohmann::ordered_json& entry : paths) {
    const auto text = [&](const char* key) { return entry.at(key).get<std::string>(); };
    fmt::print("{} {}{}: {}\n", text("path"), text("effect"),
               entry.at("folder").is_null() ? "" : ", like its folder " + text("folder"),
               text("reason"));
    if (!entry.at("allow").is_null())
      fmt::print("  To let it cross, add to .hermitignore: {}\n", text("allow"));
  }
}

}  // namespace hermitfs
