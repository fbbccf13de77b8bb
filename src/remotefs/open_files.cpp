#include "remotefs/open_files.h"

#include <algorithm>

namespace hermitfs {

std::shared_ptr<OpenFile> OpenFiles::find(const FileId& id) const {
  const auto file = files_.find(id);
  return file == files_.end() ? nullptr : file->second;
}

std::shared_ptr<OpenFile> OpenFiles::open(const Attr& attr) {
  if (auto file = find(attr.id)) return file;
  inodes_.pin(attr);
  // A small open file is not opened in the sandbox, so the cache may come to have its only copy.
  blocks_.set_pinned(attr.id, true);
  if (const auto cached = blocks_.version(attr.id); cached && cached->stamp != attr.stamp())
    blocks_.drop(attr.id);
  return files_[attr.id] = std::make_shared<OpenFile>(OpenFile{attr.id, Clock::now()});
}

void OpenFiles::erase(FileId id) {
  inodes_.drop_pending(id);
  inodes_.unpin(id);
  blocks_.set_pinned(id, false);
  files_.erase(id);
}

void OpenFiles::retire(const OpenFile& file) {
  if (!file.handles.empty() || file.unanswered() > 0) return;
  if (inodes_.current(file.id).links == 0) {
    blocks_.drop(file.id);
    inodes_.forget_alias(file.id);
  }
  erase(file.id);
}

void OpenFiles::bind(const std::shared_ptr<OpenFile>& file, const FileId& sandbox_id) {
  const FileId id = inodes_.from_agent({.id = sandbox_id}).id;
  if (std::exchange(file->may_change_id, false) && !files_.contains(id)) {
    Attr attr = *inodes_.confirmed(file->id);
    attr.id = id;
    erase(std::exchange(file->id, id));
    open(attr);
    files_[id] = file;
    blocks_.drop(id);
  }
  inodes_.add_alias(file->id, id);
}

void OpenFiles::renamed(const RelPath& from, const RelPath& to, bool exchange) {
  const auto moved = [](const RelPath& path, const RelPath& old_top, const RelPath& new_top) {
    auto now = path.moved(old_top, new_top);
    return now ? std::optional(std::move(*now)) : std::nullopt;
  };
  for (const auto& [id, file] : files_) {
    std::optional<RelPath>& path = file->path;
    if (path && from.contains(*path))
      path = moved(*path, from, to);
    else if (path && to.contains(*path))
      path = exchange ? moved(*path, to, from) : std::nullopt;
  }
}

msg::Handle OpenFiles::announce(const OpenFile& file, OpenHandle& handle) const {
  handle.announced = true;
  if (const auto& other = handle.redirected)
    return {handle.number, handle.access, other->first, other->second, false, true};
  return {handle.number, handle.access, file.name(), inodes_.sandbox_id(file.id)};
}

void OpenFiles::hold_open(const OpenFile& file) {
  const uint64_t connection = link_.connection();
  for (const auto& handle : file.handles) {
    if (connection != 0 && std::exchange(handle->held_on, connection) == connection) continue;
    // A failure shows when the handle is used.
    handle->may_be_too_late = true;
    std::ignore =
        client_.send(msg::StatHandle{.handle = announce(file, *handle)},
                     [handle](const Result<Attr>& held) { handle->may_be_too_late = !held; });
  }
}

void OpenFiles::hold_open(const RelPath& path) {
  for (const auto& [id, file] : files_)
    if (file->path == path) hold_open(*file);
}

void OpenFiles::release(const OpenHandle& handle) {
  // An agent that has ended holds nothing, and none should be started for this.
  if (handle.announced && link_.status().state != LinkStatus::State::kResting)
    std::ignore = client_.send(msg::Release{.number = handle.number}, [](auto) {});
}

void OpenFiles::back_up(OpenFile& file) {
  const auto is_held = [](const auto& handle) {
    return handle->announced && !handle->may_be_too_late;
  };
  if (std::ranges::all_of(file.handles, is_held)) return;
  const Attr& attr = inodes_.current(file.id);
  if (std::string data;
      attr.size == 0 || (attr.size <= kPieceSize && blocks_.read(file.id, 0, attr.size, data)))
    file.backup.emplace(attr, std::move(data));
  hold_open(file);
}

bool OpenFiles::restore_backup(OpenFile& file) {
  if (!file.backup || file.unanswered() > 0 || blocks_.has(file.id, 0)) return false;
  // It stays, since the answer to another handle of the file can drop the cached copy again.
  auto [attr, data] = *file.backup;
  inodes_.pending(file.id) = attr;
  blocks_.drop(file.id);
  blocks_.put(file.id, {attr.stamp(), false}, 0, std::move(data));
  return true;
}

}  // namespace hermitfs
