#include "overlay/router.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>

#include "base/text.h"
#include "policy/default_rules.h"
#include "policy/symlink_rule.h"
#include "sync/sqlite_file.h"

namespace hermitfs::overlay {
namespace {

// The caller sees only an errno, so the reason goes to the log.
Error refusal(const RelPath& path, std::string_view why) {
  Error error{EACCES,
              printable(path.str()) + " cannot be made through the mount: " + std::string(why)};
  spdlog::info("{}", error.message);
  return error;
}

bool is_build_output(const Verdict& verdict) {
  return verdict.reason == Reason::kIgnored || verdict.reason == Reason::kHomeCache ||
         verdict.reason == Reason::kGitIgnored || verdict.reason == Reason::kDependencies;
}

}  // namespace

Verdict Router::judge(const RelPath& path, uint32_t mode) const {
  return rules_.judge(path, Rules::type_of(mode),
                      [this](const RelPath& folder) { return is_git_folder(folder); });
}

// Stats the exact names that git looks for, to avoid listing every folder above every change.
bool Router::is_git_folder(const RelPath& folder) const {
  if (names_.is_git_folder(folder)) return true;
  if (purpose_ == Purpose::kRead) return false;
  const auto holds = [&](std::string_view name) {
    const auto path = folder.child(name);
    return path && workspace_.stat(*path);
  };
  return holds("HEAD") && (holds("commondir") || (holds("objects") && holds("refs")));
}

bool Router::is_excepted(const RelPath& path) const {
  return std::ranges::any_of(names_.exceptions_along(path), [&](const auto& exception) {
    return exception.second == SandboxNames::Cause::kContent || !workspace_.stat(exception.first);
  });
}

// SQLite would ruin a database if its log came from the other side, however the log is ignored.
bool Router::is_side_file_of_hosts(const RelPath& path) const {
  const std::optional<RelPath> database = sync::database_of(path);
  return database && crosses(*database, S_IFREG) && sync::is_side_file(workspace_, path);
}

// It is that of the host's hidden database, or would be that of the sandbox's.
bool Router::is_side_file_of_ignored(const RelPath& path) const {
  const std::optional<RelPath> database = sync::database_of(path);
  if (!database || crosses(*database, S_IFREG)) return false;
  if (workspace_.stat(path)) return sync::is_side_file(workspace_, path);
  const auto name = names_.find(*database);
  return name && name->type == S_IFREG;
}

bool Router::crosses(const RelPath& path, uint32_t mode) const {
  const Verdict verdict = judge(path, mode);
  const bool by_rules = verdict.comes_down()
                            ? !S_ISREG(mode) || !is_side_file_of_ignored(path)
                            : !verdict.goes_up() && S_ISREG(mode) && is_side_file_of_hosts(path);
  return by_rules && !is_excepted(path);
}

// A link that leads out of the workspace may be made there, and the Mount will not follow it.
bool Router::link_crosses(const RelPath& path, const std::string& target) const {
  if (!crosses(path, S_IFLNK)) return false;
  const std::filesystem::path root = workspace_.root_path();
  const std::string reached = (root / path.parent().str() / target).lexically_normal();
  const auto inside = contained_target(path, reached, workspace_.root_path());
  const auto is_git = [this](const RelPath& folder) { return is_git_folder(folder); };
  return !inside || rules_.judge_link(path, *inside, is_git).comes_down();
}

// Whether it is too early to say if a new entry crosses. Either its folder in the sandbox has a
// .gitignore that ignores itself, and so never comes down, or it may be the log of an ignored
// database that is yet to come. It starts in the sandbox, and if it does cross, sync brings it.
bool Router::is_undecided(const RelPath& path) const {
  if (const auto database = sync::database_of(path); database && !crosses(*database, S_IFREG))
    return !workspace_.stat(path);
  const RelPath folder = path.parent();
  const Result<RelPath> file = folder.child(kGitIgnoreName);
  const auto name = file && !folder.is_root() ? names_.find(*file) : std::nullopt;
  return name && name->cause == SandboxNames::Cause::kEntry && !workspace_.stat(path) &&
         !rules_.is_tracked(path, Rules::EntryType::kFolder);
}

bool Router::starts_on_host(const RelPath& path, uint32_t mode, const std::string& target) const {
  return entry_crosses(path, mode, target) && !is_undecided(path);
}

bool Router::marks_dependencies(const RelPath& path) const {
  return is_dependency_marker(path.name()) && !path.parent().is_root() &&
         crosses_as_folder(path.parent());
}

bool Router::is_under_sandboxs_marker(const RelPath& path, uint32_t mode) const {
  const auto is_marked = [](const auto& folder) {
    return folder.second == SandboxNames::Cause::kContent;
  };
  return std::ranges::any_of(names_.exceptions_along(path), is_marked) &&
         judge(path, mode).comes_down();
}

// A name that the rules have just released stays the sandbox's until sync has brought it.
bool Router::is_sandboxs(const RelPath& path, uint32_t mode) const {
  return !crosses(path, mode) || names_.find(path);
}

// A folder that commands no longer see, and that stays on the host for the hidden files in it.
bool Router::is_husk(const RelPath& path, const Attr& attr) const {
  if (!attr.is_folder() || !names_.is_dropped(path)) return false;
  const auto shown = list(path);
  if (!shown || !shown->empty()) return false;
  const auto refuse_any = [](int, const Entry&) { return Status(Error{ENOTEMPTY, {}}); };
  return workspace_.for_each_name(path, refuse_any).code() == ENOTEMPTY;
}

Result<Attr> Router::stat(const RelPath& path) const {
  auto attr = workspace_.stat(path);
  if (attr ? !crosses(path, attr->mode) || is_husk(path, *attr)
           : attr.code() != ENOENT && !crosses_as_folder(path))
    return os_error(printable(path.str()), ENOENT);
  return attr;
}

bool Router::is_steady(const RelPath& path, uint32_t mode) const {
  return rules_.crosses_untracked(path, Rules::type_of(mode)) &&
         !(S_ISDIR(mode) ? names_.is_dropped(path) : sync::database_of(path).has_value());
}

Result<std::vector<Entry>> Router::list(const RelPath& folder, bool* steady) const {
  if (!crosses_as_folder(folder)) return os_error(printable(folder.str()), ENOENT);
  std::vector<Entry> entries = TRY(workspace_.list(folder));
  std::vector<Entry> shown;
  shown.reserve(entries.size());
  bool all_steady = true;
  for (Entry& entry : entries) {
    Attr& attr = entry.attr;
    const auto path = folder.child(entry.name);
    attr.watched = path && is_steady(*path, attr.mode);
    // That quick verdict settles nearly all files.
    const bool is_shown = !path || (attr.watched && !attr.is_folder()) ||
                          (crosses(*path, attr.mode) && !is_husk(*path, attr));
    all_steady &= is_shown && attr.watched;
    if (is_shown) shown.push_back(std::move(entry));
  }
  if (steady != nullptr) *steady = all_steady;
  return shown;
}

Status Router::may_put(const RelPath& path) const {
  if (const auto there = workspace_.stat(path)) {
    if (crosses(path, there->mode)) return {};
    return refusal(path, "the host has something of its own there");
  }
  // A repository can be built one harmless entry at a time, so its last marker is refused.
  if (!GitShape::is_marker(path.name())) return {};
  GitShape shape = GitShape::of(TRY(workspace_.list(path.parent())));
  shape.add_name(path.name());
  return shape.is_git() ? refusal(path, "git would take its folder for a repository") : Status();
}

Result<bool> Router::moves_whole(const RelPath& from, const RelPath& to, Edits& edits) const {
  const std::vector<Entry> entries = TRY(workspace_.list(from));
  if (GitShape::of(entries).is_git()) return false;
  for (const Entry& entry : entries) {
    const RelPath before = TRY(from.child(entry.name));
    const RelPath after = TRY(to.child(entry.name));
    if (!TRY(entry_moves(before, entry.attr, after, edits))) return false;
  }
  return true;
}

Result<bool> Router::entry_moves(const RelPath& from, const Attr& attr, const RelPath& to,
                                 Edits& edits) const {
  const Verdict before = rules_.judge(from, Rules::type_of(attr.mode));
  const Verdict after = rules_.judge(to, Rules::type_of(attr.mode));
  if (is_build_output(before) && is_build_output(after)) return true;
  if (attr.problem != 0) return os_error(printable(from.str()), attr.problem);
  if (!before.comes_down() || !after.comes_down()) return false;
  for (const RelPath& path : {from, to})
    if (Rules::SandboxEdit edit = TRY(begin_edit(path))) edits.push_back(std::move(edit));
  if (attr.is_symlink()) return !link_crosses(from, attr.target) || link_crosses(to, attr.target);
  return attr.is_folder() ? moves_whole(from, to, edits) : true;
}

}  // namespace hermitfs::overlay
