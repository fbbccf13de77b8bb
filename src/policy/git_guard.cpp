#include "policy/git_guard.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <cstdio>
#include <map>
#include <ranges>

#include "base/mutex.h"
#include "base/text.h"
#include "policy/git_config.h"
#include "policy/git_folders.h"
#include "policy/snapshot_file.h"
#include "policy/symlink_rule.h"

namespace hermitfs {
namespace {

class GitGuardTree final : public GitGuard {
 public:
  GitGuardTree(Tree& inner, GitGuardOptions options)
      : inner_(inner), options_(std::move(options)), folders_(inner) {}

  std::vector<GitRefusal> refusals() const override {
    const Lock lock(mutex_);
    const auto all = std::views::values(refusals_);
    return {all.begin(), all.end()};
  }

  Result<Attr> stat(const RelPath& path) override {
    Attr attr = TRY(inner_.stat(path));
    folders_.note_entry(path);
    sanitize(path, attr);
    track_destination(path, attr);
    return attr;
  }

  Result<std::vector<Entry>> list(const RelPath& folder) override {
    std::vector<Entry> entries = TRY(inner_.list(folder));
    folders_.note_shape(folder, GitShape::of(entries));
    for (Entry& entry : entries) {
      if (entry.attr.is_folder()) {
        if (const auto path = folder.child(entry.name)) track_destination(*path, entry.attr);
      } else if (entry.attr.is_symlink() || is_checked_git_name(entry.name)) {
        if (const auto path = folder.child(entry.name)) sanitize(*path, entry.attr);
      }
    }
    return entries;
  }

  Result<std::unique_ptr<File>> open(const RelPath& path, const OpenOptions& options) override {
    if ((options.flags & O_CREAT) != 0) folders_.note_entry(path);
    const GitRole role = role_of(path);
    if (role == GitRole::kNone || role == GitRole::kSubfolder) return inner_.open(path, options);

    const bool reads = (options.flags & O_ACCMODE) != O_WRONLY;
    if (role == GitRole::kHook) return reads ? refuse_hook(path) : inner_.open(path, options);
    if (const auto attr = inner_.stat(path); attr && !attr->is_file() && !attr->is_folder())
      return refuse({path, "", "it is not a regular file"});
    const bool overwrites =
        (options.flags & O_ACCMODE) != O_RDONLY && (options.flags & O_APPEND) == 0;
    if (overwrites && is_config_role(role) && has_hidden_settings(shown_text(path).value_or("")))
      return refuse({path, "", "writing it in place would drop the settings that are hidden"});
    auto file = std::make_unique<SnapshotFile>(
        TRY(inner_.open(path, options)), [this, path](File& real) { return load(path, real); });
    if (reads) TRY(file->read(0, 0));
    return file;
  }

  Status make(const RelPath& path, uint32_t mode) override {
    folders_.note_entry(path);
    return inner_.make(path, mode);
  }

  Status symlink(const RelPath& path, const std::string& target) override {
    folders_.note_entry(path);
    return inner_.symlink(path, target);
  }

  Status link(const RelPath& existing, const RelPath& path) override {
    folders_.note_entry(path);
    return inner_.link(existing, path);
  }

  Status unlink(const RelPath& path) override {
    TRY(inner_.unlink(path));
    forget_refusals(path);
    return {};
  }

  // The kernel keeps its cached names across a rename, so no lookup will show the markers again.
  Status rename(const RelPath& from, const RelPath& to, unsigned flags) override {
    if (is_config_role(role_of(to)) && (flags & RENAME_EXCHANGE) == 0)
      TRY(restore_hidden(from, to));
    folders_.note_entry(to);
    folders_.copy(from, to);
    if ((flags & RENAME_EXCHANGE) != 0) folders_.copy(to, from);
    TRY(inner_.rename(from, to, flags));
    // Again, for the markers that other threads saw during the rename.
    folders_.copy(from, to);
    if ((flags & RENAME_EXCHANGE) != 0) folders_.copy(to, from);
    forget_refusals(from);
    forget_refusals(to);
    return {};
  }

  // What a name inside git metadata is called decides how it is checked, so it must not change.
  Status follow_rename(const RelPath& from, const RelPath& to) override {
    if (folders_.locate(from) != Location::kOutside) return os_error("folder", ENOENT);
    folders_.copy(from, to);
    folders_.copy_links(from, to);
    return {};
  }

  Status rmdir(const RelPath& path) override { return inner_.rmdir(path); }
  Status change(const RelPath& path, const AttrChange& change) override {
    return inner_.change(path, change);
  }
  Result<Xattrs> xattrs(const RelPath& path) override { return inner_.xattrs(path); }
  void inherit(const RelPath& heir, const RelPath& predecessor, bool user_xattrs) override {
    inner_.inherit(heir, predecessor, user_xattrs);
  }
  Status sync_folder(const RelPath& folder) override { return inner_.sync_folder(folder); }
  Result<Space> space() override { return inner_.space(); }
  bool watches_entries(const RelPath& folder) override { return inner_.watches_entries(folder); }
  EventSource* events() override { return inner_.events(); }

 private:
  using Location = GitFolders::Location;
  static constexpr size_t kMaxRefusals = 100;
  // Of a config whose every line is hidden.
  static constexpr size_t kMaxServedSize = 20 * kMaxGitConfigSize;

  // The kernel resolves a name only after stat(), or a folder's after list() too. It reads a
  // symlink through stat() every time.
  void track_destination(const RelPath& path, Attr& attr) {
    if (attr.is_folder()) return folders_.note_destination(path, path);
    if (!attr.is_symlink()) return;
    const auto target = contained_target(path, attr.target, options_.root_path);
    if (!target) return;
    if (const auto destination = link_destination(path, *target))
      folders_.note_destination(path, *destination);
    else
      attr.target.clear();  // too long a path to keep track of
  }

  GitRole role_of(const RelPath& path) {
    const GitRole role = git_role(path, options_);
    const bool anywhere = role == GitRole::kNone || role == GitRole::kGitFile ||
                          other_tools_role(path) != GitRole::kNone;
    return anywhere || folders_.locate(path) != Location::kOutside ? role : GitRole::kNone;
  }

  // Makes `attr` agree with what open() will serve, and disarms what would bypass open().
  void sanitize(const RelPath& path, Attr& attr) {
    if (attr.is_folder()) return;
    const GitRole role = role_of(path);
    if (role == GitRole::kNone || (role == GitRole::kSubfolder && !attr.is_symlink())) return;
    if (attr.is_symlink()) {
      attr.target.clear();
      refuse({path, "", "it is a symlink, which would lead git past the check"});
    } else if (!attr.is_file()) {
      // The kernel opens a FIFO without calling us, and git would block on it for ever.
      attr.mode = S_IFREG | (attr.mode & ACCESSPERMS);
    } else if (role == GitRole::kHook) {
      constexpr uint32_t kExecutable = S_IXUSR | S_IXGRP | S_IXOTH;
      if ((attr.mode & kExecutable) != 0) refuse_hook(path);
      attr.mode &= ~kExecutable;
    } else if (role != GitRole::kConfig || folders_.locate(path) == Location::kInside) {
      // git reads as many bytes as stat promised.
      if (const auto text = shown_text(path)) attr.size = text->size();
    }
  }

  Result<std::string> shown_text(const RelPath& path) {
    const std::unique_ptr<File> real = TRY(inner_.open(path, {.flags = O_RDONLY}));
    return load(path, *real);
  }

  // git saves a config by renaming a draft, which it made from the text that it was shown.
  Status restore_hidden(const RelPath& draft, const RelPath& config) {
    const Result<Attr> attr = inner_.stat(draft);
    if (!attr || !attr->is_file()) return {};
    if (attr->size > kMaxServedSize) return os_error(printable(config.str()), EFBIG);
    const std::unique_ptr<File> reader = TRY(inner_.open(draft, {.flags = O_RDONLY}));
    const std::string text = TRY(reader->read(0, attr->size));
    if (!has_hidden_settings(text)) return {};
    const std::unique_ptr<File> writer = TRY(inner_.open(draft, {.flags = O_WRONLY | O_TRUNC}));
    TRY(writer->write(0, git_role(config, options_) == GitRole::kConfig ? restore_git_settings(text)
                                                                        : restore_settings(text)));
    return writer->flush();
  }

  Result<std::string> load(const RelPath& path, File& real) {
    std::string text = TRY(real.read(0, kMaxGitConfigSize + 1));
    if (text.size() > kMaxGitConfigSize) return refuse({path, "", "it is larger than 1 MiB"});
    // Most files named `config` are not git's, and git can do nothing with them.
    const bool is_git_config = git_role(path, options_) == GitRole::kConfig;
    const bool suspect = is_git_config && folders_.locate(path) == Location::kSuspect;
    if (suspect && is_malformed_git_config(text)) return text;
    auto checked = check_git_file(path, std::move(text), options_, [this](const RelPath& folder) {
      return is_object_store(folder);
    });
    if (auto* refusal = std::get_if<GitRefusal>(&checked)) return refuse(std::move(*refusal));
    auto& served = std::get<ServedConfig>(checked);
    if (served.hidden.empty()) {
      forget_refusals(path);
      return std::move(served.text);
    }
    constexpr size_t kMaxKeyShown = 200;
    const std::string key = printable(served.hidden.front().substr(0, kMaxKeyShown));
    // A file that may not be git's at all must never be served altered.
    if (suspect)
      return refuse({path, key, "it sets " + key + ", and git could take its folder for metadata"});
    const size_t more = served.hidden.size() - 1;
    refuse({path, key,
            "it is served without " + key +
                (more > 0 ? " and " + std::to_string(more) + " more" : "") +
                ", which could run a program"});
    return std::move(served.text);
  }

  bool is_object_store(const RelPath& folder) {
    const auto alternates = RelPath::parse(folder.str() + "/info/alternates");
    return folder.name() == "objects" && inner_.stat(folder).code() != ENOTDIR && alternates &&
           folders_.locate(*alternates) == Location::kInside;
  }

  Error refuse_hook(const RelPath& path) {
    return refuse({path, "", "it is a hook, which git would run on a mount with -o exec"});
  }

  Error refuse(GitRefusal refusal) {
    Error error{EACCES, printable(refusal.path.str()) + ": " + refusal.why};
    const Lock lock(mutex_);
    const bool known = refusals_.contains(refusal.path);
    if (!known && refusals_.size() == kMaxRefusals) return error;
    if (!known) spdlog::warn("{}", error.message);
    const RelPath path = refusal.path;
    refusals_[path] = std::move(refusal);
    return error;
  }

  void forget_refusals(const RelPath& path) {
    const Lock lock(mutex_);
    auto at = refusals_.lower_bound(path);
    while (at != refusals_.end() && path.contains(at->first)) at = refusals_.erase(at);
  }

  Tree& inner_;
  const GitGuardOptions options_;
  GitFolders folders_;
  mutable Mutex mutex_;
  std::map<RelPath, GitRefusal> refusals_ GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<GitGuard> GitGuard::create(Tree& inner, GitGuardOptions options) {
  return std::make_unique<GitGuardTree>(inner, std::move(options));
}

}  // namespace hermitfs
