#include "policy/tree_facts.h"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/codec.h"
#include "base/io.h"
#include "base/text.h"
#include "policy/default_rules.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

// Folders without facts are forgotten once they are gone, and all of them past the second number.
constexpr size_t kFoldersBetweenEvictions = 2048;
constexpr size_t kMaxPlainFolders = 200'000;
// The sandbox may write .gitignore files, so the memory for them is bounded.
constexpr uint64_t kMaxPatternMemory = uint64_t{256} << 20;
constexpr uint64_t kMemoryPerPattern = 256;

std::string ignore_file_in(const RelPath& folder) {
  return (folder.is_root() ? "" : folder.str() + '/').append(kGitIgnoreName);
}

uint64_t pattern_memory(const IgnoreText& text) {
  uint64_t lines = std::ranges::count(text.current, '\n');
  for (const std::string& version : text.earlier) lines += std::ranges::count(version, '\n');
  return 2 * text.size() + kMemoryPerPattern * lines;
}

}  // namespace

Stamp stamp_from_stat(const struct stat& found) {
  return {static_cast<uint64_t>(found.st_size), to_ns(found.st_mtim.tv_sec, found.st_mtim.tv_nsec),
          to_ns(found.st_ctim.tv_sec, found.st_ctim.tv_nsec)};
}

Result<std::string> read_git_ignore(int fd, const std::string& name) {
  struct stat found {};
  if (::fstatat(fd, name.c_str(), &found, AT_SYMLINK_NOFOLLOW) != 0)
    return has_vanished(errno) ? Result<std::string>("") : os_error("it cannot be read");
  if (!S_ISREG(found.st_mode)) return "";
  const UniqueFd file =
      TRY(own_fd(::openat(fd, name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC),
                 "it cannot be read"));
  return read_all(file.get(), IgnorePatterns::kMaxText);
}

TreeFacts::TreeFacts(std::shared_ptr<PinnedTree> tree, std::shared_ptr<GitSource> git)
    : tree_(std::move(tree)), git_(std::move(git)) {
  if (Result<UniqueFd> root = tree_->open_fd({}, O_PATH | O_DIRECTORY)) root_ = std::move(*root);
}

// It only tells whether the cache is current, so it may skip the PinnedTree's costlier resolving.
TreeFacts::Version TreeFacts::version_of(const std::string& path) const {
  struct stat found {};
  if (::fstatat(root_.get(), path.c_str(), &found, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) != 0)
    return {};
  return {found.st_ino, stamp_from_stat(found)};
}

bool TreeFacts::is_current(const RelPath& path, const Cached& cached) const {
  return cached.settled && cached.edits_revision == git_->edits_revision() &&
         version_of(path.str()) == cached.folder &&
         (cached.ignore_file == Version() ||
          version_of(ignore_file_in(path)) == cached.ignore_file);
}

TreeFacts::Folder TreeFacts::probe(const RelPath& path, Cached& cached, IgnoreText& text) const {
  const int64_t now_ns = wall_clock_ns();
  cached.edits_revision = git_->edits_revision();
  cached.folder = version_of(path.str());
  cached.ignore_file = version_of(ignore_file_in(path));
  cached.settled =
      cached.folder.stamp.is_settled(now_ns) && cached.ignore_file.stamp.is_settled(now_ns);

  Folder facts;
  const Result<UniqueFd> opened = tree_->open_fd(path, O_PATH | O_DIRECTORY);
  if (!has_vanished(opened.code()) && opened.code() != ESTALE) {
    const auto has = [&](std::string_view name) {
      return opened && tree_->stat_fd(opened->get(), std::string(name));
    };
    facts.has_marker = std::ranges::any_of(kDependencyMarkers, has);
    facts.has_git_entry = has(".git");
    Result<std::string> read =
        opened ? read_git_ignore(opened->get(), std::string(kGitIgnoreName)) : opened.error();
    if (read) {
      text.current = std::move(*read);
    } else {
      text.problem = read.code() == EFBIG ? "it is larger than 1 MiB" : read.error().message;
      cached.settled &= read.code() == EFBIG;
    }
  }
  // After the file was read, since an edit is recorded before it is made.
  text.earlier = git_->earlier_versions(path, text.current);
  if (!text.empty()) text.name = printable(ignore_file_in(path));
  return facts;
}

void TreeFacts::store(Cached& cached, Folder facts, IgnoreText text) {
  cost_ -= std::exchange(cached.cost, 0);
  if (!text.empty() && cost_ + pattern_memory(text) > kMaxPatternMemory) {
    text = {.name = text.name, .problem = "the .gitignore files have over a million lines in all"};
    cached.settled = false;
  }
  if (!text.empty() || facts.has_marker || facts.has_git_entry)
    facts.fingerprint = Digest::of(encode(text) + (facts.has_marker ? 'm' : '-') +
                                   (facts.has_git_entry ? 'g' : '-'));
  if (!text.empty()) {
    cost_ += cached.cost = pattern_memory(text);
    facts.ignore_file.emplace(std::move(text), cached.ignore_case);
  }
  cached.facts = std::make_shared<const Folder>(std::move(facts));
}

std::shared_ptr<const TreeFacts::Folder> TreeFacts::folder(const RelPath& path,
                                                           const Repository* around,
                                                           std::shared_ptr<const Repository>& own) {
  const Lock lock(mutex_);
  evict_plain_folders();
  Cached& cached = folders_[path];
  const std::shared_ptr<const Folder> before = cached.facts;
  const uint64_t generation = generation_;
  const auto ignores_case = [&] { return (own ? *own : *around).record().ignore_case; };
  if (before && (cached.generation == generation || is_current(path, cached))) {
    own = git_->repository_at(path, before->has_git_entry, generation);
    cached.generation = generation;
    if (cached.ignore_case == ignores_case()) return before;
  }

  IgnoreText text;
  Folder facts = probe(path, cached, text);
  own = git_->repository_at(path, facts.has_git_entry, generation);
  const bool has_earlier = !text.earlier.empty() || (before && before->ignore_file &&
                                                     !before->ignore_file->text().earlier.empty());
  cached.generation = generation;
  cached.ignore_case = ignores_case();
  store(cached, std::move(facts), std::move(text));
  if (cached.facts->fingerprint != (before ? before->fingerprint : Digest()) &&
      (has_earlier || (own ? *own : *around).tracks(path, true)))
    ++revision_;
  return cached.facts;
}

// Each name that is looked up in vain is judged as a folder too, so these would add up.
void TreeFacts::evict_plain_folders() {
  if (folders_.size() < 2 * kept_by_eviction_ + kFoldersBetweenEvictions) return;
  const bool is_full = folders_.size() > kMaxPlainFolders;
  std::erase_if(folders_, [&](const auto& entry) {
    return entry.second.facts->fingerprint == Digest() &&
           (is_full || version_of(entry.first.str()) == Version());
  });
  kept_by_eviction_ = folders_.size();
}

}  // namespace hermitfs
