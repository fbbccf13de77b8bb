#include "overlay/sides.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <span>

#include "base/text.h"
#include "policy/symlink_rule.h"

namespace hermitfs::overlay {

Sides::Sides(std::shared_ptr<PinnedTree> workspace, Link& link, RemoteTree& remote,
             std::unique_ptr<Staging> staging, SyncControl sync)
    : workspace_(std::move(workspace)),
      link_(link),
      remote_(remote),
      staging_(std::move(staging)),
      sync_(std::move(sync)),
      rules_(workspace_->root_path(), link.welcome().root_is_home()) {}

Tree& Sides::tree(Side side) {
  if (side == Side::kSandbox) return remote_;
  return side == Side::kHost ? *workspace_ : staging_->tree();
}

Result<Router> Sides::router(Router::Purpose purpose) {
  Result<Rules> rules =
      purpose == Router::Purpose::kRead ? rules_.current_for_reading() : rules_.current_on_host();
  const bool was_broken = rules_broken_.exchange(!rules);
  if (rules) {
    const Lock lock(latest_mutex_);
    latest_rules_ = *rules;
    return Router(*workspace_, names_, std::move(*rules), purpose);
  }
  if (!was_broken)
    spdlog::error("the mount is closed until this is mended: {}", rules.error().message);
  return Error{EACCES, rules.error().message};
}

Router Sides::latest_router() {
  const Lock lock(latest_mutex_);
  return {*workspace_, names_, latest_rules_, Router::Purpose::kRead};
}

// A staged file is in the sandbox before it leaves the staging folder, so that is asked first.
Result<Sides::Found> Sides::find(const Router& router, const RelPath& path) {
  if (path.is_root()) return Found{Side::kHost, TRY(workspace_->stat(path))};
  if (Result<Attr> hosts = router.stat(path); hosts.code() != ENOENT)
    return Found{Side::kHost, TRY(std::move(hosts))};
  if (staging_->contains(path))
    if (Result<Attr> staged = staging_->tree().stat(path)) return Found{Side::kStaging, *staged};
  if (!router.crosses_as_folder(path.parent()))
    return Found{Side::kSandbox, TRY(remote_.stat(path))};

  // A name that would cross as anything needs no look at the sandbox.
  const auto may_be = [&](uint32_t type) { return router.is_sandboxs(path, type); };
  if (entries_.may_have(path) && (may_be(S_IFREG) || may_be(S_IFDIR) || may_be(S_IFLNK)))
    if (Attr attr = TRY(entries_.stat(path)); may_be(attr.mode))
      return Found{Side::kSandbox, std::move(attr)};
  return os_error(printable(path.str()), ENOENT);
}

Result<std::vector<Entry>> Sides::list(const Router& router, const RelPath& folder, bool* steady) {
  const bool crosses = router.crosses_as_folder(folder);
  std::vector<Entry> entries = TRY(crosses ? router.list(folder, steady) : remote_.list(folder));
  for (auto& [name, attr] : entries) {
    const RelPath path = attr.is_symlink() ? folder.child(name).value_or(folder) : RelPath();
    attr = as_shown(path, {crosses ? Side::kHost : Side::kSandbox, std::move(attr)});
  }

  const size_t listed = entries.size();
  for (const RelPath& path : staging_->within(folder))
    if (const auto attr = staging_->tree().stat(path); attr && path.parent() == folder)
      entries.push_back({std::string(path.name()), as_shown(path, {Side::kStaging, *attr})});
  for (auto& [name, attr] : crosses ? entries_.list(folder) : std::vector<Entry>()) {
    if (std::ranges::binary_search(std::span(entries).first(listed), name, {}, &Entry::name))
      continue;
    if (const auto path = folder.child(name); path && router.is_sandboxs(*path, attr.mode))
      entries.push_back({std::move(name), as_shown(*path, {Side::kSandbox, std::move(attr)})});
  }
  if (steady != nullptr && (entries.size() > listed || names_.names_in(folder))) *steady = false;
  if (entries.size() == listed) return entries;
  std::ranges::stable_sort(entries, {}, &Entry::name);
  entries.erase(std::ranges::unique(entries, {}, &Entry::name).begin(), entries.end());
  return entries;
}

// The two roots differ, so the symlink rule is applied here, with the root of the link's own side.
Attr Sides::as_shown(const RelPath& path, Found found) {
  Attr& attr = found.attr;
  attr.id = identities_.shown({found.side, attr.id});
  attr.watched &= found.side == Side::kHost;
  if (attr.is_symlink()) {
    const bool needs_sandboxs = found.side == Side::kSandbox && attr.target.starts_with('/');
    const std::string root =
        needs_sandboxs ? link_.welcome().root.value_or(RootInfo{}).path : workspace_->root_path();
    attr.target = contained_target(path, attr.target, root).value_or("");
  }
  return std::move(attr);
}

Side Sides::side_for(const Router& router, const RelPath& path, uint32_t mode,
                     const std::string& target, bool exclusive) {
  if (router.starts_on_host(path, mode, target)) {
    // Such a name does not say which file it is for, and that may be one of the sandbox's.
    const bool is_save = exclusive && path.name().starts_with('.') && path.name().ends_with(".tmp");
    return is_save ? Side::kStaging : Side::kHost;
  }
  const bool stages = S_ISREG(mode) && looks_temporary(path.name(), exclusive) &&
                      router.crosses_as_folder(path.parent()) &&
                      entries_.stat(path).code() == ENOENT;
  return stages ? Side::kStaging : Side::kSandbox;
}

Status Sides::edit(const Router& router, Side side, const RelPath& path,
                   const std::function<Status()>& change) {
  Rules::SandboxEdit edit = side == Side::kHost ? TRY(router.begin_edit(path)) : nullptr;
  TRY(change());
  if (!edit) return {};
  if (const auto attr = workspace_->stat(path))
    files_.keep_while_open(identities_.shown({side, attr->id}), std::move(edit));
  return {};
}

bool Sides::is_reachable() { return link_.status().state != LinkStatus::State::kDown; }

// Events come before the answer.
Status Sides::hear_of_sync() { return link_.call(msg::Barrier{}); }

Status Sides::after_push(const std::function<Status()>& work) {
  if (pusher_ == std::this_thread::get_id()) return work();
  return sync_.after_push([&] {
    pusher_ = std::this_thread::get_id();
    Status done = work();
    pusher_ = std::thread::id();
    return done;
  });
}

// Until then the sandbox has the old entry in the way, or a folder that is about to go.
Status Sides::await_removals(const RelPath& path) {
  if (!from_host_.touch(path)) return {};
  const uint64_t mark = from_host_.mark();
  TRY(after_push([this] { return hear_of_sync(); }));
  from_host_.forget(mark);
  return {};
}

Status Sides::put(const Router& router, Side side, const RelPath& path, uint32_t mode,
                  const std::function<Status()>& make) {
  if (side == Side::kHost) {
    std::optional<Lock> lock;
    if (GitShape::is_marker(path.name())) lock.emplace(marker_mutex_);
    TRY(router.may_put(path));
    return edit(router, side, path, make);
  }
  if (side == Side::kStaging) {
    TRY(staging_->add(path));
    Status made = make();
    staging_->forget_if_gone(path);
    on_staged_();
    return made;
  }
  if (!router.crosses_as_folder(path.parent())) return make();
  TRY(await_removals(path));
  using enum SandboxNames::Cause;
  if (S_ISREG(mode) && router.marks_dependencies(path)) {
    // The folder becomes the sandbox's own, which must have all that it has shown so far.
    return after_push([&]() -> Status {
      TRY(hear_of_sync());
      TRY(ensure_in_sandbox(path.parent()));
      TRY(make());
      names_.made(path.parent(), S_IFDIR, kContent);
      return {};
    });
  }
  TRY(ensure_in_sandbox(path.parent()));
  TRY(make());
  names_.made(path, mode, router.crosses(path, mode) ? kEntry : kRules);
  return {};
}

void Sides::note_gone(Side side, const RelPath& path) {
  if (side == Side::kHost) from_host_.add(path);
  if (side == Side::kStaging) staging_->forget_if_gone(path);
  if (side != Side::kSandbox) return;
  const auto name = names_.find(path);
  if (name) from_sandbox_.add(path);
  names_.removed(path);
  // Until sync has heard that a venv is gone, it would hide a new folder of that name. And what a
  // .gitignore has released would be out of view while it is on its way to the host.
  if (name && (name->cause == SandboxNames::Cause::kContent || path.name() == kGitIgnoreName))
    tell_sync_of(path);
}

// The change may be a deferred one. After a failure here, sync's next pass hears of it.
void Sides::tell_sync_of(const RelPath& path) {
  if (remote_.sync_folder(path.parent())) std::ignore = after_push(sync_.barrier);
}

void Sides::prepare_to_remove(const RelPath& folder) {
  if (!names_.has_any_within(folder) && !from_sandbox_.touch(folder)) return;
  const uint64_t mark = from_sandbox_.mark();
  if (after_push(sync_.barrier)) from_sandbox_.forget(mark);
}

// If we made the folder ourselves, and the host's were removed before sync had seen both, sync
// would take the sandbox's for new and bring it back.
Status Sides::ensure_in_sandbox(const RelPath& folder) {
  TRY(remote_.cache_alone({folder.parent(), folder}));
  const Result<Attr> there = remote_.stat(folder);
  if (there && there->is_folder()) return {};
  if (!there && there.code() != ENOENT && there.code() != ENOTDIR) return there.error();
  return after_push([&] { return make_in_sandbox(folder); });
}

// The RemoteTree may not have heard of sync's changes yet, but its next answer comes after them.
Status Sides::make_in_sandbox(const RelPath& folder) {
  if (folder.is_root()) return {};
  const Result<Attr> hosts = workspace_->stat(folder);
  const uint32_t mode = S_IFDIR | S_IRWXU | (hosts ? hosts->mode & ACCESSPERMS : 0);
  Status made = remote_.make(folder, mode);
  if (made.code() == ENOENT) {
    TRY(make_in_sandbox(folder.parent()));
    made = remote_.make(folder, mode);
  }
  if (!made && made.code() != EEXIST) return made;
  names_.set_dropped(folder, false);
  return {};
}

}  // namespace hermitfs::overlay
