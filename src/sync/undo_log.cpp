#include "sync/undo_log.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <ranges>

#include "base/blocks.h"
#include "base/codec.h"
#include "base/damage.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "sync/content.h"
#include "sync/flush.h"
#include "sync/sparse_writer.h"
#include "tree/ownership.h"
#include "tree/tree_walk.h"

namespace hermitfs::sync {
namespace {

namespace fs = std::filesystem;

// A log is this line, then entries as repeated field 1 of a Protocol Buffers message. Format 2
// only adds to the fields of format 1.
constexpr std::string_view kLogMagic = "hermitfs undo ";
constexpr std::string_view kFirstLogHeader = "hermitfs undo 1\n";
constexpr std::string_view kLogHeader = "hermitfs undo 2\n";
constexpr uint64_t kDiskBlock = 4096;
// An undo reads a step's log whole.
constexpr uint64_t kMaxLogBytes = uint64_t{512} << 20;
// Forgetting what a step wrote only means that one more version of a file may be kept.
constexpr size_t kMaxWrittenRemembered = 16384;

uint64_t on_disk(uint64_t size) { return (size / kDiskBlock + 1) * kDiskBlock; }

// 0 for a name that is no number.
uint64_t number_named(const fs::path& path) {
  return parse_number(path.filename().native()).value_or(0);
}

Status copy_out(int source, uint64_t size, const std::string& path) {
  SparseWriter copy{
      TRY(own_fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), path))};
  inherit_ownership(source, copy.fd.get());
  TRY(for_each_block(
      source, 0, size, [&](std::string_view block) { return copy.write(block); },
      [&](uint64_t hole) { return copy.size += hole, Status(); }));
  return copy.finish();
}

std::optional<UndoLog::Owner> owner_of(const PinnedTree& tree, const RelPath& path) {
  const Result<UniqueFd> file = tree.open_fd(path, O_PATH);
  struct stat facts {};
  if (!file || ::fstat(file->get(), &facts) != 0) return std::nullopt;
  return UndoLog::Owner{facts.st_uid, facts.st_gid};
}

}  // namespace

Result<std::unique_ptr<UndoLog>> UndoLog::open(std::string folder, uint64_t quota) {
  TRY(make_private_folder(folder));
  std::unique_ptr<UndoLog> log(new UndoLog(std::move(folder), quota));
  for (const fs::path& name : list_folder(log->folder_))
    if (const uint64_t step = number_named(name); step != 0) log->measure(step);
  if (!log->steps_.empty()) log->current_ = log->steps_.rbegin()->first + 1;
  return log;
}

Status UndoLog::check(const std::string& folder) {
  const UndoLog log(folder, 0);
  for (const fs::path& name : list_folder(folder)) {
    const uint64_t step = number_named(name);
    const Result<std::vector<Entry>> entries = log.entries(step);
    if (step == 0 || entries.code() == ENOENT) continue;  // it was undone
    for (const Entry& entry : TRY(entries)) {
      std::error_code missing;
      const std::string kept = log.file_path(step, entry.file);
      if (entry.file != 0 && (fs::file_size(kept, missing) < entry.before.size || missing))
        return Error{kDamaged, printable(kept) + " is damaged"};
    }
  }
  return {};
}

void UndoLog::measure(uint64_t step) {
  StepInfo& info = steps_[step] = {.undoable = ::access(log_path(step).c_str(), F_OK) == 0};
  for (const fs::path& name : list_folder(step_folder(step)))
    if (struct stat file{}; ::stat(name.c_str(), &file) == 0)
      info.bytes += on_disk(std::min<uint64_t>(file.st_size, file.st_blocks * 512));
}

Status UndoLog::check_room(uint64_t bytes) const {
  const auto own = steps_.find(current_);
  const uint64_t used = own == steps_.end() ? 0 : own->second.bytes;
  if (used + on_disk(bytes) <= quota_) return {};
  return Error{EDQUOT,
               fmt::format("its present content does not fit what is left of the {} MiB kept for "
                           "undo; sync again, move it away, or mount with a larger --undo-quota",
                           quota_ >> 20)};
}

Status UndoLog::check_log_room() const {
  if (log_size_ <= kDiskBlock || (log_size_ < kMaxLogBytes && steps_.at(current_).bytes < quota_))
    return {};
  return Error{EDQUOT,
               "this step of undo is full; sync again, or mount with a larger --undo-quota"};
}

Status UndoLog::keep(PinnedTree& tree, const RelPath& path, const Node& before, const Node& after,
                     bool appends) {
  TRY(begin_step());
  TRY(check_log_room());
  Entry entry{.path = path, .before = before, .after = after, .appended = appends};
  const auto written = written_.find(path);
  entry.intermediate = before.is_file() && after.is_file() && written != written_.end() &&
                       written->second.digest == before.digest &&
                       (appends || !written->second.only_appended);
  if (before.is_symlink()) entry.target = TRY(tree.stat(path)).target;
  if (before.is_syncable() && !before.is_file()) entry.owner = owner_of(tree, path);
  if (before.is_file() && !entry.intermediate && !appends && !before.same_content(after)) {
    const uint64_t bytes = stored_size(TRY(tree.stat(path)));
    TRY(check_room(bytes));
    latest_file_bytes_ = on_disk(bytes);
    make_room(latest_file_bytes_);
    entry.file = ++files_;
    entry.kept_as_is = true;
    steps_[current_].bytes += latest_file_bytes_;
  }
  latest_ = entry;
  log_size_before_latest_ = log_size_;
  Status kept = entry.file != 0 ? store(tree, entry) : Status();
  if (kept) kept = append(entry);
  if (!kept) {
    cancel();
    return kept.error().within("its present content cannot be kept for undo");
  }
  remember(entry);
  return {};
}

void UndoLog::remember(const Entry& entry) {
  if (!entry.intermediate && written_.size() >= kMaxWrittenRemembered) written_.clear();
  if (entry.intermediate)
    written_[entry.path].digest = entry.after.digest;
  else if (entry.after.is_file() && !entry.before.same_content(entry.after))
    written_[entry.path] = {entry.after.digest, entry.appended};
  else
    written_.erase(entry.path);
}

void UndoLog::note_unflushed(const std::string& path) {
  if (unflushed_.size() <= kMaxPathsToFlush) unflushed_.insert(path.substr(folder_.size() + 1));
}

// Keeps the old file as a hard link, which costs nothing and keeps its owner too. A file with other
// names could go on changing through them, so that one is copied.
Status UndoLog::store(PinnedTree& tree, const Entry& entry) {
  const UniqueFd file = TRY(open_regular(tree, entry.path));
  const std::string kept = file_path(current_, entry.file);
  note_unflushed(kept);
  if (TRY(tree.stat_fd(file.get())).links == 1 &&
      ::linkat(AT_FDCWD, proc_path(file.get()).c_str(), AT_FDCWD, kept.c_str(),
               AT_SYMLINK_FOLLOW) == 0)
    return {};
  return copy_out(file.get(), entry.before.size, kept);
}

void UndoLog::cancel() {
  if (latest_.file != 0) {
    ::unlink(file_path(current_, latest_.file).c_str());
    steps_[current_].bytes -= latest_file_bytes_;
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
  note_unflushed(step_folder(current_));
  log_ = std::move(log);
  steps_[current_] = {};
  log_size_ = 0;
  set_log_size(kLogHeader.size());
  make_room(0);
  return {};
}

uint64_t UndoLog::total_bytes() const {
  uint64_t total = 0;
  for (const auto& [step, info] : steps_) total += info.bytes;
  return total;
}

void UndoLog::make_room(uint64_t bytes) {
  while (steps_.begin()->first != current_ &&
         (total_bytes() + bytes > quota_ || steps_.size() > kMaxSteps))
    retire(steps_.begin()->first, {});
}

Status UndoLog::append(const Entry& entry) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_bytes(1, encode(entry));
  make_room(bytes.size());
  TRY(write_at(log_.get(), log_size_, bytes));
  note_unflushed(log_path(current_));
  set_log_size(log_size_ + bytes.size());
  return {};
}

void UndoLog::set_log_size(uint64_t size) {
  steps_.at(current_).bytes += size - log_size_;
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
    const Result<std::vector<Entry>> read = entries(step);
    if (read.code() == kDamaged) return set_aside(step);
    const std::vector<Entry> all = TRY(read);
    if (found.empty())
      first = all.empty() || all.back().joins_step == 0 ? step : all.back().joins_step;
    found.push_back(step);
  }
  return found;
}

Error UndoLog::set_aside(uint64_t step) {
  const std::string aside = damaged_path(step_folder(step));
  if (::rename(step_folder(step).c_str(), aside.c_str()) != 0) return os_error(printable(aside));
  steps_.erase(step);
  return {kDamaged, fmt::format("nothing was undone, since the log of a step is damaged. It is now "
                                "in {}, beside the earlier contents that it kept, as numbered "
                                "files. The next undo goes on without that step",
                                printable(aside))};
}

Result<std::vector<UndoLog::Entry>> UndoLog::entries(uint64_t step, bool* is_whole) const {
  const std::string log = TRY(read_file(log_path(step), SIZE_MAX));
  std::vector<Entry> entries;
  if (log.empty() && files(step).empty()) return entries;  // a kill came before its header
  if (!log.starts_with(kLogHeader) && !log.starts_with(kFirstLogHeader)) {
    const size_t end = log.find_first_not_of("0123456789", kLogMagic.size());
    if (!log.starts_with(kLogMagic) || end == log.npos || end == kLogMagic.size() ||
        log[end] != '\n')
      return Error{kDamaged, printable(log_path(step)) + " is damaged"};
    return Error{EPROTO, log_path(step) + " was written by a later hermitfs; upgrade this one"};
  }
  try {
    protozero::pbf_reader reader(log.data() + kLogHeader.size(), log.size() - kLogHeader.size());
    while (reader.next()) {
      if (reader.wire_type() != protozero::pbf_wire_type::length_delimited) break;
      Result<Entry> entry = decode<Entry>(reader.get_bytes());
      if (!entry) break;
      entries.push_back(std::move(*entry));
      if (reader.length() == 0) return entries;
    }
  } catch (const protozero::exception&) {  // NOLINT(bugprone-empty-catch): told below
  }
  if (is_whole != nullptr && log.size() > kLogHeader.size()) *is_whole = false;
  return entries;
}

std::vector<uint64_t> UndoLog::files(uint64_t step) const {
  std::vector<uint64_t> numbers;
  for (const fs::path& name : list_folder(step_folder(step)))
    if (const uint64_t number = number_named(name); number != 0) numbers.push_back(number);
  return numbers;
}

void UndoLog::retire(uint64_t step, const std::vector<uint64_t>& spared) {
  ::unlink(log_path(step).c_str());
  for (const fs::path& name : list_folder(step_folder(step)))
    if (!std::ranges::binary_search(spared, number_named(name))) ::unlink(name.c_str());
  if (!spared.empty()) return measure(step);
  ::rmdir(step_folder(step).c_str());
  steps_.erase(step);
}

std::string UndoLog::step_folder(uint64_t step) const {
  return fmt::format("{}/{}", folder_, step);
}

std::string UndoLog::file_path(uint64_t step, uint64_t file) const {
  return fmt::format("{}/{}", step_folder(step), file);
}

}  // namespace hermitfs::sync
