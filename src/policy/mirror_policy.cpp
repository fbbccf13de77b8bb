#include "policy/mirror_policy.h"

#include <spdlog/spdlog.h>

#include <filesystem>

#include "base/text.h"
#include "policy/symlink_rule.h"

namespace hermitfs {
namespace {

// The caller sees only an errno, so the reason goes to the log.
Status check_writable(const RelPath& path, const Verdict& verdict) {
  if (verdict.comes_down()) return {};
  Error error{EACCES, "cannot be changed through the mount: " + explain(path, verdict).text()};
  spdlog::debug("{}", error.message);
  return error;
}

Verdict becomes_git_metadata(const RelPath& folder) {
  return {Crossing::kProtected, Reason::kVersionControl, static_cast<uint16_t>(folder.depth())};
}

bool is_ignored_or_cache(const Verdict& verdict) {
  return verdict.reason == Reason::kIgnored || verdict.reason == Reason::kHomeCache ||
         verdict.reason == Reason::kGitIgnored || verdict.reason == Reason::kDependencies;
}

}  // namespace

bool MirrorPolicy::shows(const RelPath& path, uint32_t mode) const {
  return rules_.judge(path, Rules::type_of(mode)).goes_up();
}

Result<Attr> MirrorPolicy::find(const RelPath& path) const {
  auto attr = workspace_.stat(path);
  if (!shows(path, attr ? attr->mode : S_IFDIR)) return os_error(printable(path.str()), ENOENT);
  return attr;
}

Result<std::vector<Entry>> MirrorPolicy::list(const RelPath& folder) const {
  if (!shows(folder, S_IFDIR)) return os_error(printable(folder.str()), ENOENT);
  std::vector<Entry> entries = TRY(workspace_.list(folder));
  std::erase_if(entries, [&](const Entry& entry) {
    const auto path = folder.child(entry.name);
    return path && !rules_.judge(*path, Rules::type_of(entry.attr.mode)).goes_up();
  });
  return entries;
}

// Stats the exact names that git looks for, to avoid listing every folder above every change.
bool MirrorPolicy::is_git(const RelPath& folder) const {
  const auto holds = [&](std::string_view name) {
    const auto path = folder.child(name);
    return path && workspace_.stat(*path);
  };
  return holds("HEAD") && (holds("commondir") || (holds("objects") && holds("refs")));
}

Verdict MirrorPolicy::judge(const RelPath& path, Rules::EntryType type) const {
  return rules_.judge(path, type, [this](const RelPath& folder) { return is_git(folder); });
}

Result<Attr> MirrorPolicy::may_change(const RelPath& path) const {
  Attr attr = TRY(find(path));
  TRY(check_writable(path, judge(path, Rules::type_of(attr.mode))));
  return attr;
}

Status MirrorPolicy::may_put(const RelPath& path, uint32_t mode) const {
  TRY(check_writable(path, judge(path, Rules::type_of(mode))));
  const auto there = workspace_.stat(path);
  if (!there) return check_not_new_repository(path);
  if ((there->mode & S_IFMT) == (mode & S_IFMT) && !there->is_folder()) return {};
  return check_writable(path, judge(path, Rules::type_of(there->mode)));
}

// A repository can be built one harmless entry at a time, so its last marker is refused.
Status MirrorPolicy::check_not_new_repository(const RelPath& path) const {
  if (!GitShape::is_marker(path.name())) return {};
  GitShape shape = GitShape::of(TRY(workspace_.list(path.parent())));
  shape.add_name(path.name());
  return shape.is_git() ? check_writable(path, becomes_git_metadata(path.parent())) : Status();
}

// A link that leads out of the workspace may be made, and the Mount will not follow it.
Status MirrorPolicy::may_link(const RelPath& path, const std::string& target) const {
  const std::filesystem::path root = workspace_.root_path();
  const std::string reached = (root / path.parent().str() / target).lexically_normal();
  const auto inside = contained_target(path, reached, workspace_.root_path());
  if (!inside) return {};
  return check_writable(path, rules_.judge_link(path, *inside, [this](const RelPath& folder) {
    return is_git(folder);
  }));
}

Status MirrorPolicy::may_move(const RelPath& from, const RelPath& to) const {
  const Attr attr = TRY(may_change(from));
  TRY(may_put(to, attr.mode));
  return may_move_below(from, attr, to);
}

// The caller has checked both paths. What lies below must be writable under both names too.
Status MirrorPolicy::may_move_below(const RelPath& from, const Attr& attr,
                                    const RelPath& to) const {
  if (attr.is_symlink() && may_link(from, attr.target)) return may_link(to, attr.target);
  if (!attr.is_folder()) return {};
  const std::vector<Entry> entries = TRY(workspace_.list(from));
  if (GitShape::of(entries).is_git()) return check_writable(from, becomes_git_metadata(from));
  for (const Entry& entry : entries)
    TRY(may_move_entry(TRY(from.child(entry.name)), entry.attr, TRY(to.child(entry.name))));
  return {};
}

Status MirrorPolicy::may_move_entry(const RelPath& from, const Attr& attr,
                                    const RelPath& to) const {
  const Verdict before = rules_.judge(from, Rules::type_of(attr.mode));
  const Verdict after = rules_.judge(to, Rules::type_of(attr.mode));
  // Build output that stays ignored does not keep its folder from being moved.
  if (is_ignored_or_cache(before) && is_ignored_or_cache(after)) return {};
  if (attr.problem != 0) return os_error(printable(from.str()), attr.problem);
  TRY(check_writable(from, before));
  TRY(check_writable(to, after));
  return may_move_below(from, attr, to);
}

}  // namespace hermitfs
