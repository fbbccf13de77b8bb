#include "remotefs/foreseen_names.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "base/maps.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxKeptTimes = 1 << 17;

}  // namespace

Attr ForeseenNames::attr_of(const Name& name) const {
  Attr attr = name.attr->is_file() ? inodes_.current(name.attr->id) : *name.attr;
  attr.watched = attr.is_folder();  // see answered()
  return attr;
}

template <class Visit>
void ForeseenNames::for_each_entry(const RelPath& folder, const Visit& visit) const {
  const size_t start = folder.is_root() ? 0 : folder.str().size() + 1;
  for (auto at = names_.upper_bound(folder); at != names_.end() && folder.contains(at->first); ++at)
    if (at->first.str().find('/', start) == std::string::npos) visit(at->first.name(), at->second);
}

std::optional<Result<Attr>> ForeseenNames::find(const RelPath& path) const {
  if (names_.empty()) return std::nullopt;
  if (const Name* name = find_ptr(names_, path))
    return name->attr ? Result<Attr>(attr_of(*name)) : os_error("stat", ENOENT);
  for (RelPath above = path; !above.is_root();) {
    above = above.parent();
    const Name* name = find_ptr(names_, above);
    if (name == nullptr) continue;
    if (!name->attr || name->made_by != 0) return os_error("stat", ENOENT);
    if (!name->attr->is_folder()) return os_error("stat", ENOTDIR);
  }
  return std::nullopt;
}

bool ForeseenNames::is_new(const RelPath& folder) const {
  const Name* name = find_ptr(names_, folder);
  return name != nullptr && name->made_by != 0;
}

void ForeseenNames::lay_over(const RelPath& folder, std::vector<Entry>& entries) const {
  std::set<std::string_view> replaced;
  for_each_entry(folder, [&](std::string_view text, const Name&) { replaced.insert(text); });
  if (!replaced.empty()) {
    std::erase_if(entries, [&](const Entry& entry) { return replaced.contains(entry.name); });
    for_each_entry(folder, [&](std::string_view text, const Name& name) {
      if (name.attr) entries.push_back({std::string(text), attr_of(name)});
    });
    std::ranges::sort(entries, {}, &Entry::name);
  }
  if (times_.empty() && ids_.empty()) return;
  for (Entry& entry : entries) entry.attr = as_shown(std::move(entry.attr));
}

Attr ForeseenNames::as_shown(Attr attr) const {
  if (const Times* times = find_ptr(times_, attr.id)) {
    if (attr.mtime_ns == times->real.mtime_ns) attr.mtime_ns = times->shown.mtime_ns;
    if (attr.ctime_ns == times->real.ctime_ns) attr.ctime_ns = times->shown.ctime_ns;
  }
  if (const ShownId* shown = find_ptr(ids_, attr.id); shown && shown->type == (attr.mode & S_IFMT))
    attr.id = shown->id;
  return attr;
}

void ForeseenNames::keep_times(const FileId& id, const Stamp& real, const Attr& foreseen) {
  if (!times_.insert_or_assign(id, Times{real, as_shown(foreseen).stamp()}).second) return;
  timed_.push_back(id);
  if (timed_.size() <= kMaxKeptTimes) return;
  times_.erase(timed_.front());
  timed_.pop_front();
}

void ForeseenNames::keep_id(const FileId& real, const Attr& foreseen) {
  ids_[real] = {foreseen.id, foreseen.mode & S_IFMT};
}

uint64_t ForeseenNames::changed_by(const RelPath& path) const {
  const Name* name = find_ptr(names_, path);
  return name != nullptr ? name->changed_by : 0;
}

std::vector<uint64_t> ForeseenNames::changes_in(const RelPath& folder) const {
  std::vector<uint64_t> serials;
  for_each_entry(folder, [&](std::string_view, const Name& name) {
    if (name.changed_by != 0) serials.push_back(name.changed_by);
  });
  return serials;
}

uint64_t ForeseenNames::latest_around(const RelPath& path) const {
  uint64_t latest = changed_by(path.parent());
  for (auto at = names_.lower_bound(path); at != names_.end() && path.contains(at->first); ++at)
    latest = std::max(latest, at->second.latest);
  return latest;
}

void ForeseenNames::set(const RelPath& path, const std::optional<Attr>& attr, uint64_t serial,
                        bool made) {
  Name& name = names_[path];
  name.attr = attr;
  name.latest = name.changed_by = serial;
  if (made || !attr) name.made_by = made ? serial : 0;
}

void ForeseenNames::set_folder(const RelPath& folder, const Attr& attr, uint64_t serial) {
  Name& name = names_[folder];
  name.attr = attr;
  name.latest = serial;
}

void ForeseenNames::touch(const RelPath& folder, int64_t now_ns) {
  if (Name* name = find_ptr(names_, folder); name != nullptr && name->attr)
    name->attr->mtime_ns = name->attr->ctime_ns = now_ns;
}

bool ForeseenNames::answered(const RelPath& path, uint64_t serial, bool as_foreseen) {
  Name* name = find_ptr(names_, path);
  if (name == nullptr) return false;
  if (name->changed_by == serial) name->changed_by = 0;
  if (name->made_by == serial) name->made_by = 0;
  if (name->latest != serial) return false;
  const bool is_folder = name->attr && name->attr->is_folder();
  if (as_foreseen && name->attr && !name->attr->is_file())
    if (const auto number = inodes_.resolve(path)) {
      const Attr& real = inodes_.current(*number);
      keep_times(real.id, real.stamp(), *name->attr);
    }
  names_.erase(path);
  return is_folder;
}

}  // namespace hermitfs
