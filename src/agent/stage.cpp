#include "agent/stage.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cstdlib>

#include "base/io.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr std::string_view kStagePrefix = ".hermitfs-seed-";
constexpr std::string_view kStageSuffix = "XXXXXX";

// One of sync's temporary names.
constexpr const char* kHiddenStages = ".hermitfs-0000000000000800.tmp";

Status remove_entry(const PinnedTree& tree, const RelPath& path) {
  return remove_tree(tree.root_path() + '/' + path.str());
}

}  // namespace

bool Stage::is_stage_name(std::string_view name) {
  return name.starts_with(kStagePrefix) && name.size() == kStagePrefix.size() + kStageSuffix.size();
}

Result<std::unique_ptr<Stage>> Stage::make(const std::filesystem::path& folder) {
  const std::string what = "cannot write to " + folder.native();
  if (const Status made = make_folders(folder); !made) return os_error(what, made.code());
  const auto pinned = TRY(PinnedTree::pin(folder));
  // Another agent may take a new stage for abandoned in the moment before it is locked.
  for (int attempt = 0; attempt < 10; ++attempt) {
    std::string path = (folder / kStagePrefix).concat(kStageSuffix);
    if (::mkdtemp(path.data()) == nullptr) return os_error(what);
    const RelPath name = TRY(RelPath::parse(std::filesystem::path(path).filename()));
    auto lock = pinned->open_fd(name, O_RDONLY | O_DIRECTORY);
    // Where there are no locks, remove_abandoned() gets none either, and removes nothing.
    if (lock) ::flock(lock->get(), LOCK_EX);
    auto tree = PinnedTree::pin(path);
    if (lock.code() == ENOENT || tree.code() == ENOENT) continue;

    std::unique_ptr<Stage> stage(new Stage);
    stage->folder_ = pinned;
    stage->name_ = name;
    stage->lock_ = TRY(std::move(lock));
    stage->tree_ = TRY(std::move(tree));
    return stage;
  }
  return os_error(what, EAGAIN);
}

void Stage::remove_abandoned(const std::filesystem::path& folder) {
  for (const std::filesystem::path& path : list_folder(folder)) {
    if (!is_stage_name(path.filename().native())) continue;
    const UniqueFd lock(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    struct stat found {};
    // In a shared folder, another user could swap theirs for a link while it is being removed.
    if (lock && ::fstat(lock.get(), &found) == 0 && found.st_uid == ::geteuid() &&
        ::flock(lock.get(), LOCK_EX | LOCK_NB) == 0)
      std::ignore = remove_tree(path);
  }
}

Result<std::unique_ptr<Stage>> Stage::make_hidden(const std::string& root) {
  remove_abandoned_hidden(root);
  return make(root + '/' + kHiddenStages);
}

void Stage::remove_abandoned_hidden(const std::string& root) {
  const std::string folder = root + '/' + kHiddenStages;
  remove_abandoned(folder);
  ::rmdir(folder.c_str());
}

Result<RelPath> Stage::path_in_root() const {
  return RelPath::parse(std::string(kHiddenStages) + '/' + name_.str());
}

Stage::~Stage() {
  // What cannot be removed now is reclaimed by the next seed.
  if (!name_.is_root()) std::ignore = remove_entry(*folder_, name_);
  if (folder_ && folder_->root_path().ends_with(kHiddenStages))
    ::rmdir(folder_->root_path().c_str());
}

Status Stage::flush() const { return flush_filesystem(lock_.get()); }

Result<bool> Stage::publish_as(const std::string& name, uint32_t mode) {
  TRY(folder_->change(name_, {.mode = (mode & ALLPERMS) | S_IRWXU}));
  const Status renamed = folder_->rename(name_, TRY(RelPath().child(name)), 0);
  if (renamed.code() == ENOTEMPTY || renamed.code() == EEXIST) return false;
  TRY(renamed);
  name_ = {};
  // A folder that cannot be read cannot be flushed by itself.
  if (!folder_->sync_folder({})) TRY(flush());
  return true;
}

Status Stage::publish_by_merging() {
  TRY(merge(name_, {}));
  return flush();
}

Status Stage::merge(const RelPath& from, const RelPath& to) {
  for (const Entry& entry : TRY(folder_->list(from)))
    TRY(merge_entry(TRY(from.child(entry.name)), entry.attr, TRY(to.child(entry.name))));
  return {};
}

Status Stage::merge_entry(const RelPath& from, const Attr& attr, const RelPath& to) {
  const auto there = folder_->stat(to);
  const bool folder_there = there && there->is_folder();
  if (folder_there) TRY(grant_owner_access(*folder_, to, *there));
  if (!attr.is_folder()) {
    if (folder_there) TRY(remove_entry(*folder_, to));
    return folder_->rename(from, to, 0);
  }
  TRY(grant_owner_access(*folder_, from, attr));
  if (there && !folder_there) TRY(folder_->unlink(to));
  TRY(folder_there ? merge(from, to) : folder_->rename(from, to, 0));
  if (folder_there && !there->owned) return {};
  return folder_->change(to, {.mode = attr.mode & ALLPERMS, .mtime_ns = attr.mtime_ns});
}

}  // namespace hermitfs
