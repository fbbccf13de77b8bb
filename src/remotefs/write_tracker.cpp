#include "remotefs/write_tracker.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "base/maps.h"
#include "base/text.h"

namespace hermitfs {

std::string LostWrite::text() const {
  return "a write to " + printable(path.str()) + " was lost (" + reason +
         "); write the file again, or remove it";
}

Error WriteTracker::restart_error() {
  return {EIO, "the sandbox restarted before the change was known to be on its disk"};
}

// Keeps the lost write's errno only if it is about space. Any other would seem to be about this
// call.
Error WriteTracker::refuse(const Error& loss, std::string why) {
  spdlog::error("{}", why);
  const bool about_space = loss.code == ENOSPC || loss.code == EDQUOT || loss.code == EFBIG;
  return {about_space ? loss.code : EIO, std::move(why)};
}

const WriteTracker::Record* WriteTracker::find_lost_by_name(const RelPath& path) const {
  const auto at = by_path_.find(path);
  const Record* record = at == by_path_.end() ? nullptr : find_ptr(records_, at->second);
  return record != nullptr && record->by_name ? record : nullptr;
}

void WriteTracker::set_path(const FileId& id, Record& record, const std::optional<RelPath>& path) {
  if (record.path == path) return;
  if (record.path) by_path_.erase(*record.path);
  record.path = path;
  if (!path) return;
  const auto [place, added] = by_path_.try_emplace(*path, id);
  if (!added) records_.at(std::exchange(place->second, id)).path.reset();
}

void WriteTracker::acknowledged(const Attr& after, const std::optional<RelPath>& path,
                                bool created) {
  if (now_() - swept_ > kWritebackTime / 5) forget_old_changes();
  Record& record = records_[after.id];
  if (path) set_path(after.id, record, path);
  if (!record.unflushed || record.unflushed->boot_id != boot_id_) record.unflushed = {boot_id_};
  record.unflushed->size = after.size;
  note_size(record, after.size);
  record.changed = now_();
  record.own_stamp = after.stamp();
  record.is_file = after.is_file();
  record.created |= created;
}

void WriteTracker::overwritten(const FileId& id) {
  if (Record* record = find_ptr(records_, id)) record->overwritten = true;
}

void WriteTracker::wrote_nonzero(const FileId& id, uint64_t offset) {
  if (Record* record = find_ptr(records_, id); record != nullptr && record->unflushed)
    record->unflushed->last_nonzero = offset;
}

// If a truncation removes the byte that is checked after a restart, the file counts as overwritten.
void WriteTracker::note_size(Record& record, uint64_t size) {
  msg::Unflushed& unflushed = *record.unflushed;
  unflushed.size = std::min(unflushed.size, size);
  if (!unflushed.last_nonzero || *unflushed.last_nonzero < size) return;
  unflushed.last_nonzero.reset();
  record.overwritten = size > 0;
}

// Forgets what the sandbox has had time to put on its disk unasked. That holds only if it is known
// to have been running just now.
void WriteTracker::forget_old_changes() {
  swept_ = now_();
  std::erase_if(records_, [this](auto& entry) {
    const Record& record = entry.second;
    if (record.loss || record.restart > record.restart_reported ||
        swept_ - record.changed < kWritebackTime)
      return false;
    if (record.path) by_path_.erase(*record.path);
    return true;
  });
}

void WriteTracker::flushed(const FileId& id) {
  Record* record = find_ptr(records_, id);
  if (record == nullptr) return;
  record->unflushed.reset();
  record->overwritten = false;
}

void WriteTracker::lost(const FileId& id, const std::optional<RelPath>& path, const Error& cause) {
  Record& record = records_[id];
  if (path) set_path(id, record, path);
  if (record.loss) return;
  record.loss = cause;
  with_loss_.insert(id);
  if (record.path)
    spdlog::error("{}", LostWrite{*record.path, cause.message}.text());
  else
    spdlog::error("a write to a file that has no name any more was lost ({})", cause.message);
}

void WriteTracker::lost_by_name(const FileId& id, const RelPath& path, const Error& cause) {
  lost(id, path, cause);
  records_.at(id).by_name = true;
}

void WriteTracker::withhold(const Attr& attr, bool withheld) {
  Record* record = find_ptr(records_, attr.id);
  if (record == nullptr || !record->loss) return;
  record->withheld = withheld;
  record->own_stamp = attr.stamp();
}

void WriteTracker::emptied(const FileId& id) {
  Record* record = find_ptr(records_, id);
  if (record == nullptr) return;
  record->loss.reset();
  record->withheld = false;
  record->restart = 0;
  if (record->unflushed) record->unflushed->last_nonzero.reset();
  record->overwritten = false;
  with_loss_.erase(id);
}

void WriteTracker::seen(const Attr& attr, bool own) {
  const auto found = records_.find(attr.id);
  if (found == records_.end()) return;
  Record& record = found->second;
  if (attr.links == 0) {
    set_path(attr.id, record, std::nullopt);
    with_loss_.erase(attr.id);
    records_.erase(found);
    return;
  }
  record.by_name = false;  // the file is there after all
  if (own) record.own_stamp = attr.stamp();
  // A smaller size after a restart is a loss. Without a restart, someone has truncated the file.
  if (record.unflushed && (own || record.unflushed->boot_id == boot_id_))
    note_size(record, attr.size);
}

void WriteTracker::named(const RelPath& path, const FileId& id) {
  if (Record* record = find_ptr(records_, id)) set_path(id, *record, path);
}

std::vector<std::pair<RelPath, FileId>> WriteTracker::take_below(const RelPath& top) {
  std::vector<std::pair<RelPath, FileId>> taken;
  for (auto at = by_path_.lower_bound(top); at != by_path_.end() && top.contains(at->first);
       at = by_path_.erase(at)) {
    taken.emplace_back(*at);
    records_.at(at->second).path.reset();
  }
  return taken;
}

void WriteTracker::unnamed(const RelPath& top, bool own) {
  for (const auto& [path, id] : take_below(top))
    if (!own && records_.at(id).by_name) named(path, id);
}

void WriteTracker::written_by_others(const RelPath& path) {
  if (find_lost_by_name(path) != nullptr) take_below(path);
}

void WriteTracker::renamed(const RelPath& from, const RelPath& to, bool exchange) {
  const auto moving = take_below(from);
  const auto displaced = take_below(to);
  const auto move = [this](const auto& taken, const RelPath& old_top, const RelPath& new_top) {
    for (const auto& [path, id] : taken)
      if (const auto now = path.moved(old_top, new_top)) named(*now, id);
  };
  move(moving, from, to);
  if (exchange) move(displaced, to, from);
}

void WriteTracker::disconnected() {
  if (std::exchange(connected_, false)) forget_old_changes();
}

std::vector<WriteTracker::Written> WriteTracker::connected(const std::string& boot_id) {
  connected_ = true;
  if (boot_id == boot_id_) return {};
  const std::string earlier = std::exchange(boot_id_, boot_id);
  ++restarts_;
  spdlog::warn("the sandbox has restarted");
  std::vector<Written> files;
  for (auto& [id, record] : records_) {
    if (!record.unflushed || record.unflushed->boot_id != earlier) continue;
    record.restart = restarts_;
    if (record.is_file && record.path) files.push_back({id, *record.path, *unflushed(id)});
  }
  std::ranges::sort(files, std::greater(),
                    [this](const Written& file) { return records_.at(file.id).changed; });
  return files;
}

std::optional<RelPath> WriteTracker::path_of(const FileId& id) const {
  const Record* record = find_ptr(records_, id);
  return record != nullptr ? record->path : std::nullopt;
}

bool WriteTracker::is_created_by_us(const FileId& id) const {
  const Record* record = find_ptr(records_, id);
  return record != nullptr && record->created;
}

bool WriteTracker::is_last_changed_by_us(const Attr& attr) const {
  const Record* record = find_ptr(records_, attr.id);
  return record != nullptr && record->own_stamp == attr.stamp();
}

std::optional<Error> WriteTracker::loss(const RelPath& path, const FileId& id) const {
  const Record* record = find_ptr(records_, id);
  return record != nullptr && record->loss ? record->loss : loss_by_name(path);
}

std::optional<Error> WriteTracker::loss_by_name(const RelPath& path) const {
  const Record* record = find_lost_by_name(path);
  return record == nullptr ? std::nullopt : record->loss;
}

std::optional<Error> WriteTracker::why_withheld(const RelPath& path, const Attr& attr) const {
  if (const Record* named = find_lost_by_name(path); named != nullptr && named->withheld)
    return named->loss;
  const Record* record = find_ptr(records_, attr.id);
  // `attr` can be the older of the two, since no event reports a write that failed.
  if (record == nullptr || !record->withheld || attr.ctime_ns > record->own_stamp.ctime_ns)
    return std::nullopt;
  return record->loss;
}

std::optional<msg::Unflushed> WriteTracker::unflushed(const FileId& id) const {
  const Record* record = find_ptr(records_, id);
  if (record == nullptr || !record->is_file || !record->unflushed) return std::nullopt;
  if (record->overwritten) return msg::Unflushed{record->unflushed->boot_id, UINT64_MAX};
  return record->unflushed;
}

std::vector<LostWrite> WriteTracker::lost_writes() const {
  std::vector<LostWrite> lost;
  for (const FileId& id : with_loss_)
    if (const Record* record = find_ptr(records_, id);
        record != nullptr && record->loss && record->path)
      lost.push_back({*record->path, record->loss->message});
  std::ranges::sort(lost, {}, &LostWrite::path);
  return lost;
}

uint64_t WriteTracker::restarts_reported(const FileId& id) const {
  const Record* record = find_ptr(records_, id);
  return record == nullptr ? 0 : record->restart_reported;
}

Status WriteTracker::report_restart(const FileId& id, uint64_t& known) {
  Record* record = find_ptr(records_, id);
  if (record == nullptr || record->restart <= known) return {};
  known = record->restart_reported = record->restart;
  return restart_error();
}

}  // namespace hermitfs
