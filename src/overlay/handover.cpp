#include "overlay/handover.h"

#include <spdlog/spdlog.h>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "policy/ignore_patterns.h"
#include "sync/content.h"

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

void Handover::hand_over_those_that_left(std::vector<Departure> files) {
  const Result<Router> now = sides_.router(Router::Purpose::kChange);
  if (!now) return;
  std::erase_if(files, [&](const Departure& file) {
    const Result<Attr> attr = sides_.workspace()->stat(file.path);
    return !attr || !attr->is_file() || now->crosses(file.path, S_IFREG);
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
