#include "overlay/sandbox_entries.h"

#include "base/text.h"

namespace hermitfs::overlay {
namespace {
// Each connection lists these folders again. Any others are listed when they are needed.
constexpr size_t kMaxLoadedFolders = 256;
}  // namespace

std::vector<Entry> SandboxEntries::list(const RelPath& folder) {
  const auto names = names_.names_in(folder);
  if (!names) return {};
  if (auto cached = remote_.list_if_cached(folder)) return std::move(*cached);
  std::vector<Entry> entries;
  for (const auto& [text, name] : *names) {
    const auto path = folder.child(text);
    if (!path || name.removed) continue;
    const std::optional<Attr> known = remote_.last_known(*path);
    const Attr bare{.id = {.inode = std::hash<RelPath>()(*path)}, .mode = name.type, .links = 1};
    entries.push_back({text, known && (known->mode & S_IFMT) == name.type ? *known : bare});
  }
  return entries;
}

bool SandboxEntries::may_have(const RelPath& path) {
  return remote_.is_cached(path.parent()) ? remote_.last_known(path).has_value()
                                          : names_.find(path).has_value();
}

Result<Attr> SandboxEntries::stat(const RelPath& path) {
  if (!may_have(path)) return os_error(printable(path.str()), ENOENT);
  const bool is_cached = remote_.is_cached(path.parent());
  const std::optional<Attr> known = remote_.last_known(path);
  if (known && !is_cached) {
    using enum LinkStatus::State;
    const LinkStatus link = link_.status();
    if (link.state == kResting ? was_watched_to_the_end(path.parent(), link) : link.state != kUp)
      return *known;
  }
  if (!is_cached) TRY(remote_.cache_alone({path.parent()}));
  return remote_.stat(path);
}

bool SandboxEntries::was_watched_to_the_end(const RelPath& folder, const LinkStatus& link) {
  const Lock lock(mutex_);
  return loaded_on_ == link.connections && loaded_.contains(folder);
}

void SandboxEntries::load() {
  const LinkStatus link = link_.status();
  const std::vector<RelPath> folders = names_.folders(kMaxLoadedFolders);
  if (link_.connection() == 0 || !remote_.cache_alone(folders)) return;
  const Lock lock(mutex_);
  loaded_ = std::set(folders.begin(), folders.end());
  loaded_on_ = link.connections;
}

}  // namespace hermitfs::overlay
