#include "overlay/handover.h"

#include <spdlog/spdlog.h>

#include <set>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "policy/ignore_patterns.h"
#include "sync/content.h"

namespace hermitfs::overlay {
namespace {
// In one handover. More would push out the ids of files that were moved while open.
constexpr size_t kMaxPassedIds = Identities::kMaxAliases / 4;
}  // namespace

Result<Permit> Handover::admit() {
  Lock lock(mutex_);
  TRY(wait_until(left_, lock, [this]() REQUIRES(mutex_) { return !closed_; }));
  ++admitted_;
  return Permit(this, [this](void*) {
    const Lock leaving(mutex_);
    if (--admitted_ == 0) left_.notify_all();
  });
}

Result<Permit> Handover::admit_alone() {
  {
    Lock lock(mutex_);
    TRY(wait_until(left_, lock, [this]() REQUIRES(mutex_) { return !closed_; }));
    closed_ = true;
  }
  Permit alone(this, [this](void*) {
    const Lock leaving(mutex_);
    closed_ = false;
    left_.notify_all();
  });
  Lock lock(mutex_);
  TRY(wait_until(left_, lock, [this]() REQUIRES(mutex_) { return admitted_ == 0; }));
  return alone;
}

bool Handover::is_rules(const RelPath& path) {
  if (path.name() != kGitIgnoreName) return false;
  const Result<Router> router = sides_.router(Router::Purpose::kChange);
  return router && router->crosses(path, S_IFREG);
}

bool Handover::has_exceptions(const RelPath& path) {
  if (!is_rules(path)) return false;
  const Result<UniqueFd> file = sync::open_regular(*sides_.workspace(), path);
  return file && read_all(file->get(), IgnorePatterns::kMaxText).value_or("").find('!') !=
                     std::string::npos;
}

Status Handover::change_rules(const RelPath& from, const RelPath& to,
                              const std::function<Status()>& change) {
  RelPath folder = to.parent();
  while (!folder.contains(from)) folder = folder.parent();
  // The first push may be long, and holds nobody up.
  if (may_hide_changes(folder)) TRY(push_if_reachable());
  const Permit alone = TRY(admit_alone());

  // What is open may change after any push, and the .gitignore may ignore itself.
  const Router before = TRY(sides_.router(Router::Purpose::kChange));
  std::vector<Departure> files = open_files_within(sides_, before, folder);
  std::erase_if(files, [&](const Departure& file) { return file.path == to; });
  if (before.crosses(to, S_IFREG)) files.push_back({to});
  const bool pushes = may_hide_changes(folder);
  if (pushes) TRY(push_if_reachable([&] { compare_sides(sides_, folder, files); }));
  for (Departure& file : files) file.is_ahead.host |= file.path == to;

  TRY(change());
  if (const Status passed = pass_ids_on(folder); !passed)
    spdlog::warn("a program in a folder that is ignored now must enter it again: {}",
                 passed.error().message);
  hand_over_those_that_left(std::move(files));
  // By this pass SandboxNames hears of the other paths.
  if (pushes) std::ignore = push_if_reachable();
  return {};
}

// Not where the .gitignore is a new folder's first entry, as it mostly is in an archive.
bool Handover::may_hide_changes(const RelPath& folder) {
  const auto refuse_others = [](int, const Entry& entry) {
    return entry.name == kGitIgnoreName ? Status() : Error{ENOTEMPTY, {}};
  };
  return sides_.has_recent_removals(folder) ||
         !sides_.workspace()->for_each_name(folder, refuse_others);
}

// The workspace can be edited without the link, so only an interrupt is a failure.
Status Handover::push_if_reachable(const std::function<void()>& work) {
  constexpr int kTries = 3;  // a push ends with its connection
  for (int tries = 0; tries < kTries && sides_.is_reachable(); ++tries)
    if (Status pushed = sides_.after_push([&] { return work(), Status(); });
        pushed || pushed.code() == EINTR)
      return pushed;
  return {};
}

// The sandbox's folders take over the ids of the host's, so that a program in one can go on. So do
// the files in them, since tar, for one, knows its own files by their inode numbers.
Status Handover::pass_ids_on(const RelPath& top) {
  const Router now = TRY(sides_.router(Router::Purpose::kChange));
  Identities& identities = sides_.identities();
  NodeTable::Folders left = kept_.known_folders(top);
  std::erase_if(left, [&](const auto& folder) {
    return identities.stored(folder.second).side != Side::kHost ||
           now.crosses_as_folder(folder.first);
  });
  if (left.empty() || !sides_.is_reachable()) return {};
  left.resize(std::min(left.size(), kMaxPassedIds));
  std::set<RelPath> needed;
  for (const auto& [folder, id] : left) needed.insert({folder.parent(), folder});
  TRY(sides_.hear_of_sync());
  TRY(sides_.remote().cache_alone({needed.begin(), needed.end()}));

  size_t passed = 0;
  const auto pass = [&](const RelPath& path, const StoredId& stored, uint32_t type) {
    if (++passed > kMaxPassedIds) return;
    if (const auto heir = sides_.remote().last_known(path); heir && (heir->mode & S_IFMT) == type)
      identities.moved(stored, {Side::kSandbox, heir->id});
  };
  for (const auto& [folder, id] : left) pass(folder, identities.stored(id), S_IFDIR);
  for (const auto& [folder, id] : left) {
    if (passed >= kMaxPassedIds) break;
    for (const auto& [name, attr] : sides_.workspace()->list(folder).value_or({})) {
      const StoredId stored{Side::kHost, attr.id};
      const Result<RelPath> path = folder.child(name);
      // An open file's id goes with its handles.
      if (path && attr.is_file() && !attr.is_hard_linked() && !now.crosses(*path, S_IFREG) &&
          !sides_.files().is_open(identities.shown(stored)))
        pass(*path, stored, S_IFREG);
    }
  }
  return {};
}

void Handover::hand_over_those_that_left(std::vector<Departure> files) {
  const Result<Router> now = sides_.router(Router::Purpose::kChange);
  if (!now) return;
  std::erase_if(files, [&](const Departure& file) {
    const Result<Attr> attr = sides_.workspace()->stat(file.path);
    return !attr || attr->is_folder() || now->crosses(file.path, attr->mode);
  });
  for (const Departure& file : files) {
    const auto pass = [&]() -> Status {
      TRY(sides_.hear_of_sync());
      return hand_over(sides_, *now, file, file.path);
    };
    const Status passed =
        sides_.is_reachable() ? sides_.after_push(pass) : Error{EIO, "it cannot be reached"};
    if (!passed)
      spdlog::warn(
          "{} is ignored now, and its latest content is in the workspace, not in the sandbox: {}",
          printable(file.path.str()), passed.error().message);
  }
}

}  // namespace hermitfs::overlay
