#include "overlay/handover.h"

#include <spdlog/spdlog.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "overlay/moves.h"

namespace hermitfs::overlay {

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

Status Handover::change_rules(const RelPath& path, const std::function<Status()>& change) {
  if (!TRY(sides_.router(Router::Purpose::kChange)).crosses(path, S_IFREG)) return change();
  const RelPath folder = path.parent();
  // The first push may be long, and holds nobody up.
  if (may_hide_changes(folder)) TRY(push_if_reachable());
  const Permit alone = TRY(admit_alone());

  // What is open for writing may change after any push, and the .gitignore may ignore itself.
  std::vector<RelPath> files = sides_.files().written_within(folder);
  const Router before = TRY(sides_.router(Router::Purpose::kChange));
  std::erase_if(
      files, [&](const RelPath& file) { return file == path || !before.crosses(file, S_IFREG); });
  files.push_back(path);
  const bool pushes = may_hide_changes(folder);
  if (pushes) TRY(push_if_reachable());

  TRY(change());
  copy_those_that_left(std::move(files));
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
Status Handover::push_if_reachable() {
  constexpr int kTries = 3;  // a push ends with its connection
  for (int tries = 0; tries < kTries && sides_.is_reachable(); ++tries)
    if (Status pushed = sides_.after_push([] { return Status(); });
        pushed || pushed.code() == EINTR)
      return pushed;
  return {};
}

void Handover::copy_those_that_left(std::vector<RelPath> files) {
  const Result<Router> now = sides_.router(Router::Purpose::kChange);
  if (!now) return;
  std::erase_if(files, [&](const RelPath& file) {
    const Result<Attr> attr = sides_.workspace()->stat(file);
    return !attr || !attr->is_file() || now->crosses(file, S_IFREG);
  });
  for (const RelPath& file : files) {
    const auto copy = [&]() -> Status {
      TRY(sides_.hear_of_sync());
      return copy_to_sandbox(sides_, *now, file);
    };
    const Status copied =
        sides_.is_reachable() ? sides_.after_push(copy) : Error{EIO, "it cannot be reached"};
    if (!copied)
      spdlog::warn(
          "{} is ignored now, and its latest content is in the workspace, not in the sandbox: {}",
          printable(file.str()), copied.error().message);
  }
}

}  // namespace hermitfs::overlay
