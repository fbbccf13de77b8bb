#include "overlay/moves.h"

#include <spdlog/spdlog.h>

#include <cstdio>
#include <optional>

#include "base/text.h"
#include "overlay/copies.h"
#include "sync/temp_file.h"

namespace hermitfs::overlay {
namespace {

Status move_non_folder(Sides& sides, const Router& router, const Place& from, const Attr& attr,
                       const Place& to, unsigned flags) {
  Tree& target = sides.tree(to.side);
  const auto place = [&] {
    if (from.side == to.side) return target.rename(from.path, to.path, flags);
    std::optional<sync::SwapLock> lock;
    if (to.side == Side::kHost) lock.emplace(*sides.workspace());
    return attr.is_file() ? copy_file(sides, from, to, flags)
                          : copy_special(target, attr, to.path, flags);
  };
  TRY(sides.edit(router, from.side, from.path, [&]() -> Status {
    TRY(sides.put(router, to.side, to.path, attr.mode, place));
    return from.side == to.side ? Status() : sides.tree(from.side).unlink(from.path);
  }));
  sides.note_gone(from.side, from.path);
  return {};
}

class Rename {
 public:
  Rename(Sides& sides, const Router& router, const RelPath& from, const RelPath& to, unsigned flags)
      : sides_(sides), router_(router), from_(from), to_(to), flags_(flags) {}

  Status run() {
    source_ = TRY(sides_.find(router_, from_));
    if (auto there = sides_.find(router_, to_); there.code() != ENOENT)
      replaced_ = TRY(std::move(there));
    if ((flags_ & RENAME_EXCHANGE) != 0) return exchange();
    if (replaced_ && (flags_ & RENAME_NOREPLACE) != 0) return os_error("rename", EEXIST);
    if (replaced_ && replaced_->attr.is_folder() != source_.attr.is_folder())
      return os_error("rename", source_.attr.is_folder() ? ENOTDIR : EISDIR);
    return source_.attr.is_folder() ? move_folder() : move_other();
  }

 private:
  // What the sandbox has made, other than a plain file, comes to the host only by way of sync,
  // which checks where a link leads and what a folder holds.
  Side side_at(const RelPath& path, const Sides::Found& entry) {
    if (entry.side == Side::kSandbox && !entry.attr.is_file()) return Side::kSandbox;
    const Side side = sides_.side_for(router_, path, entry.attr.mode, entry.attr.target);
    return side == Side::kStaging && entry.side == Side::kSandbox ? Side::kSandbox : side;
  }

  Status move_other() {
    const Side side = side_at(to_, source_);
    const bool takes_name_over = replaced_ && replaced_->side != side &&
                                 replaced_->side != Side::kStaging && side != Side::kStaging;
    if (!takes_name_over) return move_other_to(side);
    // Sync must not see one of the two changes without the other, nor miss both: if the old entry
    // came back, it would take that for unchanged, and the sandbox's for deleted.
    return sides_.after_push([&]() -> Status {
      TRY(move_other_to(side));
      std::ignore = sides_.barrier();
      return {};
    });
  }

  Status move_other_to(Side side) {
    TRY(move_non_folder(sides_, router_, {source_.side, from_}, source_.attr, {side, to_}, flags_));
    if (replaced_ && replaced_->side != side) {
      Tree& other = sides_.tree(replaced_->side);
      TRY(sides_.edit(router_, replaced_->side, to_, [&] { return other.unlink(to_); }));
      sides_.note_gone(replaced_->side, to_);
    }
    return {};
  }

  // Whether the entry can get that name by a rename on its own side alone.
  Result<bool> stays_put(const Sides::Found& entry, const RelPath& from, const RelPath& to) {
    if (entry.side != Side::kHost)
      return side_at(to, entry) == entry.side && !router_.crosses(to, entry.attr.mode);
    if (side_at(to, entry) != Side::kHost) return false;
    if (!entry.attr.is_folder()) return true;
    if (sides_.names().has_any_within(from) || !sides_.staging().within(from).empty()) return false;
    return router_.moves_whole(from, to, edits_);
  }

  Status exchange() {
    if (!replaced_) return os_error("rename", ENOENT);
    if (source_.side != replaced_->side || !TRY(stays_put(source_, from_, to_)) ||
        !TRY(stays_put(*replaced_, to_, from_)))
      return os_error("rename", EXDEV);
    return sides_.put(router_, source_.side, from_, replaced_->attr.mode, [&] {
      return sides_.put(router_, source_.side, to_, source_.attr.mode,
                        [&] { return sides_.tree(source_.side).rename(from_, to_, flags_); });
    });
  }

  Status move_folder() {
    if (replaced_ && !TRY(sides_.list(router_, to_)).empty()) return os_error("rename", ENOTEMPTY);
    if (TRY(stays_put(source_, from_, to_)) && (!replaced_ || replaced_->side == source_.side)) {
      // On the host, hidden files at the new name are in the way.
      const Status moved = rename_on(source_.side);
      const bool is_in_the_way = moved.code() == ENOTEMPTY || moved.code() == EEXIST;
      if (!is_in_the_way || source_.side != Side::kHost) return moved;
    }
    for (const RelPath& path : sides_.staging().within(from_)) TRY(unstage(sides_, path));
    std::vector<Departure> files = open_files_within(sides_, router_, from_);
    return sides_.after_push([&] {
      compare_sides(sides_, from_, files);
      return move_folder_on_both_sides(files);
    });
  }

  Status rename_on(Side side) {
    TRY(sides_.put(router_, side, to_, S_IFDIR,
                   [&] { return sides_.tree(side).rename(from_, to_, flags_); }));
    sides_.note_gone(side, from_);
    sides_.names().set_dropped(to_, false);
    return {};
  }

  // The sandbox has all that the folder shows, and renames it in one step. The host does the same
  // where it can. Otherwise it follows by sync, as it would after a command's `mv`.
  Status move_folder_on_both_sides(const std::vector<Departure>& files) {
    if (router_.crosses_as_folder(to_.parent())) TRY(sides_.make_in_sandbox(to_.parent()));
    if (source_.side == Side::kHost) TRY(sides_.make_in_sandbox(from_));
    TRY(sides_.remote().rename(from_, to_, flags_));
    sides_.names().removed(from_);
    sides_.names().moved_folder(from_, to_);
    sides_.names().set_dropped(to_, false);
    const bool renamed = source_.side == Side::kHost && router_.crosses_as_folder(to_) &&
                         router_.moves_whole(from_, to_, edits_).value_or(false) &&
                         rename_on(Side::kHost);
    for (const Departure& file : files)
      if (const Status moved = renamed ? Status() : move_ahead_of_sync(file); !moved)
        spdlog::warn("{} stays in the workspace under its old name: {}", printable(file.path.str()),
                     moved.error().message);
    TRY(sides_.barrier());
    if (renamed) return {};
    if (const auto now = sides_.find(router_, to_);
        now && now->attr.is_folder() && sides_.find(router_, from_).code() == ENOENT)
      sides_.identities().moved({source_.side, source_.attr.id}, {now->side, now->attr.id});
    return {};
  }

  // Sync would leave it under its old name, since it is open or has not crossed as it is now.
  Status move_ahead_of_sync(const Departure& file) {
    const RelPath to = TRY(file.path.moved(from_, to_));
    const Attr attr = TRY(sides_.workspace()->stat(file.path));
    if (router_.entry_crosses(to, attr.mode, attr.target)) {
      TRY(make_on_host(file.path.parent(), to.parent()));
      return move_non_folder(sides_, router_, {Side::kHost, file.path}, attr, {Side::kHost, to},
                             RENAME_NOREPLACE);
    }
    TRY(hand_over(sides_, router_, file, to));
    return sides_.edit(router_, Side::kHost, file.path,
                       [&] { return sides_.workspace()->unlink(file.path); });
  }

  // Makes `folder`, and those above it, with the modes that they have under their old names.
  Status make_on_host(const RelPath& old, const RelPath& folder) {
    PinnedTree& host = *sides_.workspace();
    if (host.stat(folder)) return {};
    if (folder != to_) TRY(make_on_host(old.parent(), folder.parent()));
    const uint32_t mode = TRY(host.stat(old)).mode;
    return sides_.put(router_, Side::kHost, folder, mode, [&] { return host.make(folder, mode); });
  }

  Sides& sides_;
  const Router& router_;
  const RelPath& from_;
  const RelPath& to_;
  const unsigned flags_;
  Sides::Found source_;
  std::optional<Sides::Found> replaced_;
  Router::Edits edits_;
};

}  // namespace

Status rename_entry(Sides& sides, const RelPath& from, const RelPath& to, unsigned flags) {
  if (from == to) return {};
  const Staging::Claim source = TRY(sides.staging().claim(from));
  const Staging::Claim target = TRY(sides.staging().claim(to));
  const Router router = TRY(sides.router(Router::Purpose::kChange));
  return Rename(sides, router, from, to, flags).run();
}

Status unstage(Sides& sides, const RelPath& path) {
  const Staging::Claim claim = TRY(sides.staging().claim(path));
  const Result<Attr> attr = sides.staging().tree().stat(path);
  if (!claim || !attr) return {};
  const Router router = TRY(sides.router(Router::Purpose::kChange));
  const Side side = router.starts_on_host(path, S_IFREG) ? Side::kHost : Side::kSandbox;
  return move_non_folder(sides, router, {Side::kStaging, path}, *attr, {side, path}, 0)
      .within(printable(path.str()) + " cannot be stored; mend that, or remove it from the mount");
}

}  // namespace hermitfs::overlay
