#include "sync/undo_log.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <ranges>

#include "base/blocks.h"
#include "base/codec.h"
#include "base/io.h"
#include "base/xdg.h"
#include "sync/chunks.h"
#include "sync/draft.h"

namespace hermitfs::sync {
namespace {

namespace fs = std::filesystem;

// A log is this line, then entries as repeated field 1 of a Protocol Buffers message.
constexpr std::string_view kLogHeader = "hermitfs undo 1\n";
constexpr uint64_t kDiskBlock = 4096;
// An undo reads a step's log whole.
constexpr uint64_t kMostLogBytes = uint64_t{512} << 20;
// Forgetting what a step wrote only means that one more version of a file may be kept.
constexpr size_t kMostWrittenRemembered = 16384;

uint64_t on_disk(uint64_t size) { return (size / kDiskBlock + 1) * kDiskBlock; }

// 0 for a name that is no number.
uint64_t number_named(const fs::path& path) {
  const std::string name = path.filename();
  uint64_t number = 0;
  std::from_chars(name.data(), name.data() + name.size(), number);
  return number;
}

std::vector<fs::path> names_in(const std::string& folder) {
  std::vector<fs::path> names;
  std::error_code error;
  for (fs::directory_iterator next(folder, error), end; !error && next != end;
       next.increment(error))
    names.push_back(next->path());
  return names;
}

Status copy_out(int source, uint64_t size, const std::string& path) {
  const UniqueFd copy =
      TRY(own_fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), path));
  return for_each_block(source, 0, size,
                        [&](std::string_view block) { return write_all(copy.get(), block); });
}

}  // namespace

Result<std::unique_ptr<UndoLog>> UndoLog::open(std::string folder, uint64_t quota) {
  TRY(make_private_folder(folder));
  std::unique_ptr<UndoLog> log(new UndoLog(std::move(folder), quota));
  for (const fs::path& name : names_in(log->folder_))
    if (const uint64_t step = number_named(name); step != 0) log->measure(step);
  if (!log->steps_.empty()) log->current_ = log->steps_.rbegin()->first + 1;
  return log;
}

void UndoLog::measure(uint64_t step) {
  StepInfo& info = steps_[step];
  total_bytes_ -= info.bytes;
  info = {.undoable = ::access(log_path(step).c_str(), F_OK) == 0};
  std::error_code error;
  for (const fs::path& name : names_in(step_folder(step)))
    if (const uint64_t size = fs::file_size(name, error); !error) info.bytes += on_disk(size);
  total_bytes_ += info.bytes;
}

Status UndoLog::check_room(const Node& before) const {
  const auto own = steps_.find(current_);
  const uint64_t used = own == steps_.end() ? 0 : own->second.bytes;
  if (used + on_disk(before.size) <= quota_) return {};
  return Error{EDQUOT,
               fmt::format("its present content does not fit what is left of the {} MiB kept for "
                           "undo; sync again, move it away, or mount with a larger --undo-quota",
                           quota_ >> 20)};
}

Status UndoLog::check_log_room() const {
  if (log_size_ <= kDiskBlock || (log_size_ < kMostLogBytes && steps_.at(current_).bytes < quota_))
    return {};
  return Error{EDQUOT,
               "this step of undo is full; sync again, or mount with a larger --undo-quota"};
}

Status UndoLog::keep(PinnedTree& tree, const RelPath& path, const Node& before, const Node& after) {
  TRY(begin_step());
  TRY(check_log_room());
  Entry entry{path, before, after};
  const auto written = written_.find(path);
  entry.passing = before.is_file() && after.is_file() && written != written_.end() &&
                  written->second == before.digest;
  if (before.is_symlink()) entry.target = TRY(tree.stat(path)).target;
  if (before.is_file() && !entry.passing && !before.same_content(after)) {
    TRY(check_room(before));
    make_room(on_disk(before.size));
    entry.file = ++files_;
    steps_[current_].bytes += on_disk(before.size);
    total_bytes_ += on_disk(before.size);
  }
  latest_ = entry;
  log_size_before_latest_ = log_size_;
  Status kept = entry.file != 0 ? store(tree, entry) : Status();
  if (kept) kept = append(entry);
  if (!kept) {
    cancel();
    return kept.error().within("its present content cannot be kept for undo");
  }
  if (written_.size() >= kMostWrittenRemembered) written_.clear();
  if (after.is_file() && (entry.passing || !before.same_content(after)))
    written_[path] = after.digest;
  else
    written_.erase(path);
  return {};
}

// A second link costs nothing, and also catches what a program that has the file open writes later.
// A file that has other names could go on changing, so that one is copied.
Status UndoLog::store(PinnedTree& tree, const Entry& entry) {
  const UniqueFd file = TRY(open_regular(tree, entry.path));
  const std::string kept = file_path(current_, entry.file);
  if (TRY(tree.stat_fd(file.get())).links == 1 &&
      ::linkat(AT_FDCWD, proc_path(file.get()).c_str(), AT_FDCWD, kept.c_str(),
               AT_SYMLINK_FOLLOW) == 0)
    return {};
  return copy_out(file.get(), entry.before.size, kept);
}

void UndoLog::cancel() {
  if (latest_.file != 0) {
    ::unlink(file_path(current_, latest_.file).c_str());
    steps_[current_].bytes -= on_disk(latest_.before.size);
    total_bytes_ -= on_disk(latest_.before.size);
  }
  written_.erase(latest_.path);
  latest_ = {};
  set_log_size(log_size_before_latest_);
  std::ignore = ::ftruncate(log_.get(), static_cast<off_t>(log_size_));
}

Status UndoLog::note_held_deletions() {
  TRY(begin_step());
  return append({.held_deletions = true});
}

Status UndoLog::begin_step() {
  if (log_) return {};
  TRY(make_private_folder(step_folder(current_)));
  const std::string path = log_path(current_);
  UniqueFd log =
      TRY(own_fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), path));
  TRY(write_all(log.get(), kLogHeader));
  log_ = std::move(log);
  steps_[current_] = {};
  log_size_ = 0;
  set_log_size(kLogHeader.size());
  make_room(0);
  return {};
}

void UndoLog::make_room(uint64_t bytes) {
  while (steps_.begin()->first != current_ &&
         (total_bytes_ + bytes > quota_ || steps_.size() > kMostSteps))
    retire(steps_.begin()->first, {});
}

Status UndoLog::append(const Entry& entry) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_bytes(1, encode(entry));
  make_room(bytes.size());
  TRY(write_at(log_.get(), log_size_, bytes));
  set_log_size(log_size_ + bytes.size());
  return {};
}

void UndoLog::set_log_size(uint64_t size) {
  uint64_t& step_bytes = steps_.at(current_).bytes;
  step_bytes = step_bytes - log_size_ + size;
  total_bytes_ = total_bytes_ - log_size_ + size;
  log_size_ = size;
}

uint64_t UndoLog::cut() {
  if (!log_) return current_;
  log_ = UniqueFd();
  if (log_size_ == kLogHeader.size()) retire(current_, {});  // every change was cancelled
  files_ = 0;
  written_ = {};
  return ++current_;
}

Status UndoLog::join_since(uint64_t first) {
  const auto earliest = steps_.lower_bound(first);
  Status noted;
  if (earliest != steps_.end() && earliest->first != current_) {
    noted = begin_step();
    if (noted) noted = append({.joins_step = first});
  }
  cut();
  return noted;
}

size_t UndoLog::depth() const {
  return std::ranges::count_if(steps_, [](const auto& step) { return step.second.undoable; });
}

Result<std::vector<uint64_t>> UndoLog::latest_steps() {
  cut();
  std::vector<uint64_t> found;
  uint64_t first = 0;
  for (const auto& [step, info] : std::views::reverse(steps_)) {
    if (step < first) break;
    if (!info.undoable) continue;
    if (found.empty()) {
      const std::vector<Entry> all = TRY(entries(step));
      first = all.empty() || all.back().joins_step == 0 ? step : all.back().joins_step;
    }
    found.push_back(step);
  }
  return found;
}

Result<std::vector<UndoLog::Entry>> UndoLog::entries(uint64_t step) const {
  const std::string log = TRY(read_file(log_path(step), SIZE_MAX));
  std::vector<Entry> entries;
  if (log.size() < kLogHeader.size()) return entries;
  if (!log.starts_with(kLogHeader))
    return Error{EPROTO, log_path(step) + " was written by a later hermitfs; upgrade this one"};
  try {
    protozero::pbf_reader reader(log.data() + kLogHeader.size(), log.size() - kLogHeader.size());
    while (reader.next(1, protozero::pbf_wire_type::length_delimited))
      entries.push_back(TRY(decode<Entry>(reader.get_bytes())));
  } catch (const protozero::exception&) {
    // A crash tore the last entry, so its change was never made.
    return entries;
  }
  return entries;
}

void UndoLog::retire(uint64_t step, const std::vector<uint64_t>& spared) {
  ::unlink(log_path(step).c_str());
  for (const fs::path& name : names_in(step_folder(step)))
    if (!std::ranges::binary_search(spared, number_named(name))) ::unlink(name.c_str());
  measure(step);
  if (!spared.empty()) return;
  ::rmdir(step_folder(step).c_str());
  total_bytes_ -= steps_.extract(step).mapped().bytes;
}

std::string UndoLog::step_folder(uint64_t step) const {
  return fmt::format("{}/{}", folder_, step);
}

std::string UndoLog::file_path(uint64_t step, uint64_t file) const {
  return fmt::format("{}/{}", step_folder(step), file);
}

}  // namespace hermitfs::sync
