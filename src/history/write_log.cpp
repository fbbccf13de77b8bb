#include "history/write_log.h"

#include <fcntl.h>

#include <utility>

namespace hermitfs::history {
namespace {

using WrittenState = WrittenFile::State;

constexpr uint64_t kLoggedChangeCost = 64;

}  // namespace

bool WriteLog::needs_attr(const WriteCall& call) {
  return call.kind == WriteCall::Kind::kOpen && !call.has_failed &&
         (call.options->flags & (O_TRUNC | O_CREAT | O_APPEND)) == 0;
}

WriteLog::EntryPtr& WriteLog::entry_at(const RelPath& path) {
  EntryPtr& entry = entries_[path];
  if (entry) return entry;
  entry = std::make_shared<Entry>();
  entry->base = path;
  if (is_within(moved_, path.parent())) entry->state = WrittenState::kUnknown;
  return entry;
}

WriteLog::EntryPtr WriteLog::entry_of(const WriteCall& call) {
  const auto found = open_.find(call.file);
  return found != open_.end() ? found->second : entry_at(call.path);
}

// With kKnown, the file is then empty.
void WriteLog::reset(Entry& entry, WrittenState state) {
  entry.state = state;
  entry.base.reset();
  entry.changes = {};
  entry.has_changed = true;
  bytes_ -= std::exchange(entry.bytes, 0);
}

void WriteLog::forget(const RelPath& top) {
  entry_at(top);
  for (auto next = entries_.find(top); next != entries_.end() && top.contains(next->first); ++next)
    reset(*next->second, WrittenState::kUnknown);
}

void WriteLog::after_call(const WriteCall& call, const std::optional<Attr>& attr) {
  using enum WriteCall::Kind;
  under_way_.erase(under_way_.find(call.path));
  if (call.has_failed && call.kind != kData) return;
  if (call.kind == kOpen) return open(call, attr);
  if (call.kind == kRemove) return remove(call.path);
  if (call.kind == kRename) return rename(call.path, *call.other);

  const EntryPtr entry = entry_of(call);
  entry->has_changed = true;
  if (call.has_failed || call.kind == kOther || entry->state == WrittenState::kRemoved) {
    reset(*entry, WrittenState::kUnknown);
    if (call.other == nullptr) return;
    for (const RelPath* path : {&call.path, call.other}) forget(*moved_.insert(*path).first);
  } else if (call.kind == kData) {
    add(*entry, call.offset, call.data, false);
  } else {
    if (call.change->mode) entry->mode = *call.change->mode & sync::kSyncedModeBits;
    if (call.change->size == 0U)
      reset(*entry, WrittenState::kKnown);
    else if (call.change->size)
      add(*entry, call.change->size, {}, true);
  }
}

void WriteLog::open(const WriteCall& call, const std::optional<Attr>& attr) {
  const EntryPtr entry = open_[call.file] = entry_at(call.path);
  const int flags = call.options->flags;
  if ((flags & O_CREAT) != 0) entry->mode_if_new = call.options->mode & sync::kSyncedModeBits;
  // The kernel asks to create only a file that it has not found.
  if ((flags & (O_CREAT | O_TRUNC)) != 0)
    reset(*entry, WrittenState::kKnown);
  else if ((attr && attr->links > 1) || entry->state == WrittenState::kRemoved)
    reset(*entry, WrittenState::kUnknown);
  else if (entry->changes.empty())
    entry->opened = attr;
}

void WriteLog::on_close(const File& file) {
  const auto closed = open_.extract(&file);
  // No path leads to it, so no take() would free its bytes.
  if (closed && closed.mapped().use_count() == 1) reset(*closed.mapped(), WrittenState::kUnknown);
}

void WriteLog::add(Entry& entry, std::optional<uint64_t> offset, std::string_view data,
                   bool truncates) {
  if (entry.state != WrittenState::kKnown) return;
  const uint64_t cost = kLoggedChangeCost + data.size();
  if (bytes_ + cost > kMaxBytes || offset > kMaxBytes) return reset(entry, WrittenState::kUnknown);
  bytes_ += cost;
  entry.bytes += cost;
  entry.changes.push_back({offset, std::string(data), truncates});
}

// A handle that is still open keeps the old entry, which no path leads to.
void WriteLog::remove(const RelPath& path) {
  EntryPtr& entry = entry_at(path);
  reset(*entry, WrittenState::kUnknown);
  entry = std::make_shared<Entry>();
  reset(*entry, WrittenState::kRemoved);
}

void WriteLog::rename(const RelPath& from, const RelPath& to) {
  if (from == to) return;
  entry_at(from);
  std::vector<std::pair<RelPath, EntryPtr>> moving;
  for (auto next = entries_.find(from); next != entries_.end() && from.contains(next->first);
       next = entries_.erase(next))
    moving.emplace_back(next->first, std::move(next->second));
  forget(to);
  for (auto& [path, entry] : moving) {
    entry->has_changed = true;
    if (const auto moved = RelPath::parse(to.str() + path.str().substr(from.str().size())))
      entries_[*moved] = std::move(entry);
    else
      reset(*entry, WrittenState::kUnknown);
  }
  remove(from);
  moved_.insert({from, to});
}

WrittenFiles WriteLog::take() {
  // Nobody can tell whether the snapshot will see a call that is under way.
  for (const RelPath& path : under_way_) forget(path);
  WrittenFiles taken;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const RelPath& path = next->first;
    Entry& entry = *next->second;
    if (entry.has_changed) {
      Entry rest;
      rest.state = entry.state;
      rest.base = path;
      taken.bytes += entry.bytes;
      std::swap(entry, rest);
      WrittenFile& written = rest;
      taken.files.emplace(path, std::move(written));
    }
    const bool is_in_use = next->second.use_count() > 1 || under_way_.contains(path);
    next = is_in_use ? std::next(next) : entries_.erase(next);
  }
  moved_.clear();
  return taken;
}

}  // namespace hermitfs::history
