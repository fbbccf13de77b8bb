#include "overlay/overlay_tree.h"

#include <fcntl.h>

#include <cstdio>

#include "overlay/copies.h"
#include "overlay/handover.h"
#include "overlay/moves.h"
#include "overlay/overlay_events.h"

namespace hermitfs::overlay {
namespace {

class OverlayTree final : public Tree {
 public:
  OverlayTree(Sides& sides, KeptEntries& kept) : sides_(sides), kept_(kept) {
    sides.files().on_rules_written([this](const RelPath& path, const OverlayFiles::Write& write) {
      return handover_.is_rules(path) ? handover_.change_rules(path, path, write) : write();
    });
  }

  // The root answers whatever the rules do, so that the mount can always be found and unmounted.
  Result<Attr> stat(const RelPath& path) override {
    return path.is_root() ? sides_.workspace()->stat(path) : kept_.stat(path);
  }

  Result<std::vector<Entry>> list(const RelPath& folder) override { return kept_.list(folder); }

  Result<Xattrs> xattrs(const RelPath& path) override {
    const Router router = TRY(sides_.router(kRead));
    const Side side = TRY(sides_.find(router, path)).side;
    return sides_.tree(side).xattrs(path);
  }

  Result<std::unique_ptr<File>> open(const RelPath& path, const OpenOptions& options) override {
    if ((options.flags & (O_ACCMODE | O_CREAT | O_TRUNC)) == O_RDONLY)
      return open_on_its_side(path, options, true);
    std::unique_ptr<File> file;
    const bool hides = ((options.flags & O_TRUNC) != 0 && handover_.has_exceptions(path)) ||
                       sides_.latest_router().marks_dependencies(path);
    TRY(changing(path, path, hides, [&]() -> Status {
      file = TRY(open_on_its_side(path, options, false));
      return {};
    }));
    return file;
  }

  Status make(const RelPath& path, uint32_t mode) override {
    const Permit admitted = TRY(handover_.admit());
    const Router router = TRY(sides_.router(kChange));
    TRY(check_absent(router, path));
    const Side side = sides_.side_for(router, path, mode);
    TRY(sides_.put(router, side, path, mode, [&]() -> Status {
      Status made = sides_.tree(side).make(path, mode);
      // The host may have kept this folder for the hidden files in it.
      if (made.code() != EEXIST || !S_ISDIR(mode) || !sides_.names().is_dropped(path)) return made;
      TRY(sides_.ensure_in_sandbox(path));
      sides_.tell_sync_of(path);
      return {};
    }));
    sides_.names().set_dropped(path, false);
    return {};
  }

  Status symlink(const RelPath& path, const std::string& target) override {
    const Permit admitted = TRY(handover_.admit());
    const Router router = TRY(sides_.router(kChange));
    TRY(check_absent(router, path));
    const Side side = sides_.side_for(router, path, S_IFLNK, target);
    return sides_.put(router, side, path, S_IFLNK,
                      [&] { return sides_.tree(side).symlink(path, target); });
  }

  // Two sides are two filesystems, and so share no file. A .gitignore must have no other name
  // by which it could be edited unnoticed.
  Status link(const RelPath& existing, const RelPath& path) override {
    const Permit admitted = TRY(handover_.admit());
    const Router router = TRY(sides_.router(kChange));
    TRY(check_absent(router, path));
    TRY(unstage(sides_, existing));
    const Sides::Found file = TRY(sides_.find(router, existing));
    const bool to_host =
        sides_.side_for(router, path, file.attr.mode, file.attr.target) == Side::kHost;
    const bool steers = existing.name() == kGitIgnoreName || path.name() == kGitIgnoreName;
    if (to_host != (file.side == Side::kHost) || (to_host && steers))
      return os_error("link", EXDEV);
    const Side side = to_host ? Side::kHost : Side::kSandbox;
    return sides_.put(router, side, path, file.attr.mode,
                      [&] { return sides_.tree(side).link(existing, path); });
  }

  Status unlink(const RelPath& path) override {
    return on_side_of(path, handover_.has_exceptions(path), [&](Side side) -> Status {
      return remove(side, path, [&] { return sides_.tree(side).unlink(path); });
    });
  }

  Status rmdir(const RelPath& path) override {
    return on_side_of(path, false, [&](Side side) -> Status {
      return remove(side, path, [&] {
        return side == Side::kHost ? remove_hosts_folder(path) : sides_.tree(side).rmdir(path);
      });
    });
  }

  Status rename(const RelPath& from, const RelPath& to, unsigned flags) override {
    const bool hides = handover_.is_rules(to) || handover_.has_exceptions(from) ||
                       sides_.latest_router().marks_dependencies(to) ||
                       ((flags & RENAME_EXCHANGE) != 0 && handover_.is_rules(from));
    return changing(from, to, hides, [&]() -> Status {
      TRY(rename_entry(sides_, from, to, flags));
      sides_.files().renamed(from, to);
      return {};
    });
  }

  Status change(const RelPath& path, const AttrChange& change) override {
    // A .gitignore that cannot be read ignores everything.
    const bool may_hide = change.size || (change.mode && (*change.mode & S_IRUSR) == 0);
    return on_side_of(path, may_hide && handover_.is_rules(path),
                      [&](Side side) { return sides_.tree(side).change(path, change); });
  }

  // Between two sides, the rename that follows sees to it.
  void inherit(const RelPath& heir, const RelPath& predecessor, bool user_xattrs) override {
    const auto router = sides_.router(kChange);
    if (!router) return;
    const auto young = sides_.find(*router, heir);
    const auto old = sides_.find(*router, predecessor);
    if (young && old && young->side == old->side)
      sides_.tree(young->side).inherit(heir, predecessor, user_xattrs);
  }

  // What a rename has moved between the sides is on both disks already.
  Status sync_folder(const RelPath& folder) override {
    const Router router = TRY(sides_.router(kRead));
    const Side side = TRY(sides_.find(router, folder)).side;
    return sides_.tree(side).sync_folder(folder);
  }

  Result<Space> space() override { return sides_.workspace()->space(); }
  bool watches_entries(const RelPath& folder) override { return kept_.watches_entries(folder); }
  EventSource* events() override { return events_.get(); }

 private:
  using enum Router::Purpose;

  // `hides` is for a change of rules that may hand paths over to the sandbox.
  Status changing(const RelPath& from, const RelPath& to, bool hides,
                  const std::function<Status()>& change) {
    if (hides) return handover_.change_rules(from, to, change);
    const Permit admitted = TRY(handover_.admit());
    return change();
  }

  Result<std::unique_ptr<File>> open_on_its_side(const RelPath& path, const OpenOptions& options,
                                                 bool reads) {
    const Staging::Claim claim = TRY(sides_.staging().claim(path));
    const Router router = TRY(sides_.router(reads ? kRead : kChange));
    OpenOptions stored = options;
    Result<Side> side = side_to_open(router, path, stored);
    const bool is_new = side.code() == ENOENT && (options.flags & O_CREAT) != 0;
    if (is_new) side = sides_.side_for(router, path, S_IFREG, {}, (options.flags & O_EXCL) != 0);
    if (!side) return side.error();

    std::unique_ptr<File> file;
    const auto open_file = [&]() -> Status {
      file = TRY(sides_.tree(*side).open(path, stored));
      file = TRY(sides_.files().wrap(*side, std::move(file), path, options.flags));
      return {};
    };
    if (is_new)
      TRY(sides_.put(router, *side, path, S_IFREG, open_file));
    else
      TRY(reads ? open_file() : sides_.edit(router, *side, path, open_file));
    return file;
  }

  Status check_absent(const Router& router, const RelPath& path) {
    const Result<Sides::Found> found = sides_.find(router, path);
    if (found) return os_error("make", EEXIST);
    return found.code() == ENOENT ? Status() : found.error();
  }

  Status on_side_of(const RelPath& path, bool hides, const std::function<Status(Side)>& change) {
    return changing(path, path, hides, [&]() -> Status {
      const Staging::Claim claim = TRY(sides_.staging().claim(path));
      const Router router = TRY(sides_.router(kChange));
      const Side side = TRY(sides_.find(router, path)).side;
      return sides_.edit(router, side, path, [&] { return change(side); });
    });
  }

  // An expected id tells the side, even of a file that has lost its name, unless the rules have
  // changed. It is replaced with the stored one.
  Result<Side> side_to_open(const Router& router, const RelPath& path, OpenOptions& options) {
    if (!options.expected) return TRY(sides_.find(router, path)).side;
    const StoredId stored = sides_.identities().stored(*options.expected);
    if (stored.side == Side::kHost && !router.crosses(path, S_IFREG))
      return os_error("open", ESTALE);
    options.expected = stored.id;
    return stored.side;
  }

  Status remove(Side side, const RelPath& path, const std::function<Status()>& removal) {
    const auto shown = side == Side::kSandbox ? sides_.remote().last_known(path) : std::nullopt;
    TRY(removal());
    if (shown) remove_hidden_twin(path, *shown);
    sides_.note_gone(side, path);
    return {};
  }

  // The folders and links that a venv had before its marker are in the workspace too, and would
  // come back into view without it. Only what holds nothing of its own is removed there.
  void remove_hidden_twin(const RelPath& path, const Attr& removed) {
    if (removed.is_file() || !sides_.latest_router().is_under_sandboxs_marker(path, removed.mode))
      return;
    PinnedTree& host = *sides_.workspace();
    const Result<Attr> twin = host.stat(path);
    if (!twin || !is_twin(*twin, removed)) return;
    if (twin->is_folder() ? host.rmdir(path) : host.unlink(path))
      sides_.note_gone(Side::kHost, path);
  }

  // A folder with hidden files of the host's goes only from the sandbox, and so from the mount.
  Status remove_hosts_folder(const RelPath& path) {
    const Router router = TRY(sides_.router(kRead));
    if (!TRY(sides_.list(router, path)).empty()) return os_error("rmdir", ENOTEMPTY);
    sides_.prepare_to_remove(path);
    Status removed = sides_.workspace()->rmdir(path);
    if (removed.code() != ENOTEMPTY) return removed;
    return sides_.after_push([&]() -> Status {
      if (Status gone = sides_.remote().rmdir(path); !gone && gone.code() != ENOENT) return gone;
      sides_.tell_sync_of(path);
      sides_.names().set_dropped(path, true);
      return {};
    });
  }

  Sides& sides_;
  KeptEntries& kept_;
  Handover handover_{sides_, kept_};
  const std::unique_ptr<EventSource> events_ = make_overlay_events(sides_, kept_.events());
};

}  // namespace

std::unique_ptr<Tree> make_overlay_tree(Sides& sides, KeptEntries& kept) {
  return std::make_unique<OverlayTree>(sides, kept);
}

}  // namespace hermitfs::overlay
