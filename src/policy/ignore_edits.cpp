#include "policy/ignore_edits.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "base/atomic_file.h"
#include "base/codec.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "policy/tree_facts.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr const char* kEditsFolder = "ignore-edits";
// Stands in for a version that is unknown.
constexpr const char* kIgnoreAll = "*\n";
constexpr size_t kMaxKeptVersions = 64;
constexpr size_t kMaxEditRecord = 4 << 20;
constexpr size_t kMaxEditRecords = 10'000;
constexpr size_t kMaxEditBytes = 64 << 20;
// A line past one of these counts on after the sandbox has removed it.
constexpr size_t kMaxAddedLineBytes = 16 << 10;
constexpr size_t kMaxFilesWithAddedLines = 1000;
constexpr size_t kMaxEntriesSearched = 200'000;

std::string edit_record_name(const std::string& file) { return Digest::of(file).hex(); }

std::string version_on_disk(const std::string& file) {
  return read_git_ignore(AT_FDCWD, file).value_or(kIgnoreAll);
}

void drop_versions_within(std::vector<std::string>& versions, const std::string& newer) {
  std::erase_if(versions, [&](const std::string& older) { return only_adds_to(newer, older); });
}

size_t size_of_versions(const std::vector<std::string>& versions) {
  size_t bytes = 0;
  for (const std::string& version : versions) bytes += version.size();
  return bytes;
}

// Whether one of `lines`, in the .gitignore of `folder`, matches an entry. True in any doubt.
bool may_match_an_entry(const std::set<std::string>& lines, const std::string& folder) {
  std::string text;
  for (const std::string& line : lines) text += line + '\n';
  const auto patterns = IgnorePatterns::parse(text, IgnorePatterns::Dialect::kGitAnyCase);
  const auto tree = PinnedTree::pin(folder);
  if (!patterns || !tree) return true;
  TreeWalk walk(**tree);
  if (!walk.enter({})) return true;
  for (size_t seen = 0; seen < kMaxEntriesSearched; ++seen) {
    const Result<std::optional<TreeWalk::Item>> next = walk.next();
    if (!next) break;
    if (!*next) return false;
    const auto& [path, attr, level] = **next;
    if (path.name() == ".git") continue;
    if (patterns->match(FoldedPath(path.str()).names(), attr.is_folder()) != nullptr ||
        (attr.is_folder() && !walk.enter(path)))
      break;
  }
  return true;
}

}  // namespace

bool only_adds_to(const std::string& newer, const std::string& older) {
  const std::vector<std::string_view> wanted = IgnorePatterns::git_lines(older);
  auto next = wanted.begin();
  for (const std::string_view line : IgnorePatterns::git_lines(newer)) {
    if (next != wanted.end() && line == *next)
      ++next;
    else if (line.starts_with('!'))
      return false;
  }
  return next == wanted.end();
}

std::vector<std::string> IgnoreEdits::Record::rebased(const std::string& current) const {
  if (!written || *written == current) return earlier;
  using LineSet = std::set<std::string_view>;
  const auto set_of = [](const auto& lines) { return LineSet(lines.begin(), lines.end()); };
  const std::vector<std::string_view> now = IgnorePatterns::git_lines(current);
  const LineSet by_user = set_of(now);
  const LineSet by_sandbox = set_of(IgnorePatterns::git_lines(*written));
  std::vector<std::string> versions;
  for (const std::string& version : earlier) {
    std::string& text = versions.emplace_back();
    const std::vector<std::string_view> lines = IgnorePatterns::git_lines(version);
    for (const std::string_view line : lines)
      if (by_user.contains(line) || !by_sandbox.contains(line)) text.append(line).push_back('\n');
    const LineSet had = set_of(lines);
    for (const std::string_view line : now)
      if (line.starts_with('!') && !by_sandbox.contains(line) && !had.contains(line))
        text.append(line).push_back('\n');
  }
  return versions;
}

// The sandbox's own text counts as its edit whoever puts it back, as `git stash pop` does.
bool IgnoreEdits::Record::is_restored(const std::string& current) const {
  if (!written || *written == current) return false;
  return restored || std::ranges::all_of(rebased(current), [&](const std::string& version) {
           return only_adds_to(current, version);
         });
}

IgnoreEdits::IgnoreEdits(std::string root, FileId root_id)
    : root_(std::move(root)),
      root_id_(root_id),
      folder_(state_home_path().value_or("") + '/' + kEditsFolder) {}

IgnoreEdits::Record IgnoreEdits::load(const std::string& name, RuleInputs& input) const {
  const std::string path = folder_ + '/' + name;
  const Result<std::string> bytes = input.read(path, 2 * kMaxEditRecord);
  if (bytes.code() == ENOENT) return {};
  if (constexpr size_t kSumSize = 32; bytes && bytes->size() > kSumSize) {
    const std::string_view body = std::string_view(*bytes).substr(kSumSize);
    Result<Record> record = decode<Record>(body);
    if (bytes->starts_with(Digest::of(body).hex()) && record && record->format == Record::kFormat)
      return std::move(*record);
  }
  spdlog::warn(
      "{} is damaged or of a later version. Until it is deleted, the .gitignore that it is about "
      "ignores every path",
      printable(path));
  return {.earlier = {kIgnoreAll}};
}

Result<UniqueFd> IgnoreEdits::lock_folder() const {
  TRY(state_home(kEditsFolder));
  return open_locked(folder_, O_RDONLY);
}

Status IgnoreEdits::store(Record record) const {
  const std::string path = folder_ + '/' + edit_record_name(record.file);
  if (record.earlier.empty()) return ::unlink(path.c_str()), Status();
  record.format = Record::kFormat;
  record.root = root_;
  record.root_id = root_id_;
  const std::string body = encode(record);
  return write_atomically(path, Digest::of(body).hex() + body, AtomicFile::kDurable);
}

void IgnoreEdits::adopt_if_moved(const std::string& name, Record record) const {
  if (record.root_id != root_id_ || root_id_.birth_ns == 0 || record.root == root_ ||
      !folder_contains(record.root, record.file))
    return;
  const Result<UniqueFd> lock = lock_folder();
  record.file.replace(0, record.root.size(), root_);
  RuleInputs unused;
  for (std::string& version : load(edit_record_name(record.file), unused).earlier)
    if (std::ranges::count(record.earlier, version) == 0)
      record.earlier.push_back(std::move(version));
  if (lock && store(std::move(record))) ::unlink((folder_ + '/' + name).c_str());
}

void IgnoreEdits::refresh_locked() {
  // A second pass finds the records that the first has adopted.
  for (int pass = 0; pass < 2 && !folder_input_.are_unchanged(); ++pass) {
    folder_input_ = {};
    folder_input_.add(folder_);
    std::map<std::string, Loaded> known = std::exchange(records_, {});
    bool found_new = false;
    for (const std::filesystem::path& path : list_folder(folder_)) {
      const std::string name = path.filename();
      if (name.starts_with('.')) continue;
      if (auto same = known.extract(name); same && same.mapped().input.are_unchanged()) {
        records_.insert(std::move(same));
        continue;
      }
      Loaded& loaded = records_[name];
      loaded.record = load(name, loaded.input);
      adopt_if_moved(name, loaded.record);
      found_new = true;
    }
    if (found_new || !known.empty()) ++revision_;
    if (!found_new) return;
  }
}

void IgnoreEdits::refresh() {
  const Lock lock(mutex_);
  refresh_locked();
}

uint64_t IgnoreEdits::revision() {
  const Lock lock(mutex_);
  return revision_;
}

std::vector<RelPath> IgnoreEdits::folders() {
  const Lock lock(mutex_);
  std::vector<RelPath> found;
  for (const auto& [name, loaded] : records_) {
    const std::string& file = loaded.record.file;
    if (!file.starts_with(root_ + '/')) continue;
    if (const auto path = RelPath::parse(file.substr(root_.size() + 1)))
      found.push_back(path->parent());
  }
  return found;
}

std::vector<std::string> IgnoreEdits::earlier_versions(const std::string& file,
                                                       const std::string& current) {
  const Lock lock(mutex_);
  refresh_locked();
  if (records_.empty()) return {};
  const auto found = records_.find(edit_record_name(file));
  if (found == records_.end()) return {};
  const Record& known = found->second.record;
  const bool restored = known.is_restored(current);
  if (restored != known.restored) {
    const Result<UniqueFd> folder_lock = lock_folder();
    RuleInputs unused;
    Record latest = load(found->first, unused);
    latest.restored = latest.is_restored(version_on_disk(file));
    // If this is lost, it is tried again whenever the file is read.
    if (folder_lock && latest.file == file) std::ignore = store(std::move(latest));
  }
  return restored ? std::vector<std::string>() : known.rebased(current);
}

Status IgnoreEdits::check_room(const Record& record) const {
  size_t count = 0;
  size_t bytes = 0;
  for (const auto& [name, loaded] : records_) {
    if (loaded.record.root != root_) continue;
    ++count;
    bytes += size_of_versions(loaded.record.earlier);
  }
  if (record.earlier.size() <= kMaxKeptVersions &&
      size_of_versions(record.earlier) <= kMaxEditRecord && count < kMaxEditRecords &&
      bytes < kMaxEditBytes)
    return {};
  return Error{EDQUOT,
               "the sandbox has rewritten .gitignore files too often for their earlier versions to "
               "be kept; make this change in the workspace yourself"};
}

Result<std::shared_ptr<void>> IgnoreEdits::begin(const std::string& file) {
  const Lock lock(mutex_);
  if (!open_edits_.contains(file)) {
    refresh_locked();
    const UniqueFd folder_lock = TRY(lock_folder());
    RuleInputs unused;
    const Record known = load(edit_record_name(file), unused);
    const std::string current = version_on_disk(file);
    Record record{.file = file};
    if (!known.is_restored(current)) record.earlier = known.rebased(current);
    drop_versions_within(record.earlier, current);
    record.earlier.push_back(current);
    TRY(check_room(record));
    TRY(store(std::move(record)));
  }
  ++open_edits_[file];
  // An edit that is never ended only keeps the user's later edits from counting for `earlier`.
  return std::shared_ptr<void>(
      this, [self = shared_from_this(), file](void*) { std::ignore = self->end(file); });
}

Status IgnoreEdits::end(const std::string& file) {
  const Lock lock(mutex_);
  if (--open_edits_[file] > 0) return {};
  open_edits_.erase(file);
  const UniqueFd folder_lock = TRY(lock_folder());
  RuleInputs unused;
  Record record = load(edit_record_name(file), unused);
  record.file = file;
  record.written = version_on_disk(file);
  forget_retracted_lines(record);
  drop_versions_within(record.earlier, *record.written);
  return store(std::move(record));
}

// A line that any kept version has is never noted as added, or the sandbox could make one of the
// user's its own, by taking it out and putting it back.
void IgnoreEdits::forget_retracted_lines(Record& record) {
  if (added_lines_.size() >= kMaxFilesWithAddedLines && !added_lines_.contains(record.file)) return;
  const std::vector<std::string_view> written = IgnorePatterns::git_lines(record.written.value());
  std::set<std::string_view> fresh(written.begin(), written.end());
  std::set<std::string>& added = added_lines_[record.file];
  std::set<std::string> retracted;
  std::erase_if(added, [&](const std::string& line) {
    return !fresh.contains(line) && retracted.insert(line).second;
  });
  for (const std::string& version : record.earlier)
    for (const std::string_view line : IgnorePatterns::git_lines(version)) fresh.erase(line);
  size_t bytes = 0;
  for (const std::string& line : added) bytes += line.size();
  for (const std::string_view line : fresh)
    if (!line.starts_with('!') && (bytes += line.size()) <= kMaxAddedLineBytes) added.emplace(line);

  if (retracted.empty() ||
      may_match_an_entry(retracted, std::filesystem::path(record.file).parent_path()))
    return;
  for (std::string& version : record.earlier) {
    std::string rest;
    for (const std::string_view line : IgnorePatterns::git_lines(version))
      if (!retracted.contains(std::string(line))) rest.append(line).push_back('\n');
    version = std::move(rest);
  }
}

}  // namespace hermitfs
