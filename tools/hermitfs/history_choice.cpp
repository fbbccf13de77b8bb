#include "history_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "policy/verdict.h"
#include "sandbox/kept_history.h"

namespace hermitfs {
namespace {

// DIR counts as the top of the workspace unless it lies in the workspace or the last mountpoint.
Result<HistoryLocation> locate_in(const NamedHistory& history, const std::string& path) {
  HistoryLocation location{history.source, history.folder};
  for (const std::string& top : {history.workspace, history.mountpoint})
    if (!top.empty() && folder_contains(top, path))
      location.folder = TRY(RelPath::parse(path.substr(std::min(path.size(), top.size() + 1))));
  return location;
}

}  // namespace

void HistoryChoice::declare(Arguments& arguments) {
  arguments.option("--source", "SOURCE", source_,
                   "Use this sandbox's history, or a kept one: a source or an id from `list`");
}

Result<MountClient> HistoryChoice::find_mount(const std::string& folder) const {
  if (source_) return Error{ENOENT, "this needs a mount, so leave out --source"};
  return hermitfs::find_mount(folder);
}

Result<HistoryLocation> HistoryChoice::choose(const std::string& path) {
  if (source_) {
    Registry registry = TRY(Registry::open());
    const NamedHistory named = TRY(find_history(registry, *source_));
    if (named.ended) kept_id_ = named.id;
    return locate_in(named, path);
  }
  std::vector<HistoryLocation> found = TRY(find_histories(path));
  // Of the sandboxes that are gone, each source's last one counts.
  for (const NamedHistory& kept :
       found.empty() ? TRY(list_kept_histories()) : std::vector<NamedHistory>()) {
    if (kept.workspace.empty() || !folder_contains(kept.workspace, path)) continue;
    std::erase_if(found, [&](const HistoryLocation& each) { return each.source == kept.source; });
    found.push_back(TRY(locate_in(kept, path)));
    kept_id_ = kept.id;
  }
  if (found.size() == 1) return std::move(found.front());
  if (found.empty())
    return Error{
        ENOENT,
        fmt::format(
            "{} is not inside a hermitfs mount, nor in the workspace of a sandbox with a history",
            printable(path))};
  std::vector<std::string> sources;
  sources.reserve(found.size());
  for (const HistoryLocation& each : found) sources.push_back(printable(each.source));
  return Error{ENOTUNIQ,
               fmt::format("{} belongs to several sandboxes; choose one with --source: {}",
                           printable(path), fmt::join(sources, ", "))};
}

Result<HistoryLocation> HistoryChoice::choose_for_folder(const std::string& folder) {
  const MountTable mounts = TRY(MountTable::read());
  const Location location = TRY(mounts.locate(folder));
  return choose(location.path);
}

std::string HistoryChoice::flag() const {
  const std::string name = is_kept() ? kept_id_ : source_.value_or("");
  return name.empty() ? "" : " --source " + shell_word(name);
}

}  // namespace hermitfs
