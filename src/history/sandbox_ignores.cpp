#include "history/sandbox_ignores.h"

#include <map>
#include <string>
#include <utility>

namespace hermitfs::history {
namespace {

// With the largest rules, they still fit one message.
constexpr size_t kMaxAddedTrackedBytes = 128 << 10;
// Each becomes a pattern that every path is matched against.
constexpr size_t kMaxOnceRecorded = 256;

bool is_left_out_by_sandbox(const Rules& rules, const RelPath& path, const Node& reported) {
  return reported.kind == sync::Kind::kLeftOut &&
         rules.judge(path, Rules::type_of(reported.mode)).goes_up();
}

// The innermost one that holds `path`; null if there is none.
RepositoryRecord* work_tree_around(GitSummary& summary, const RelPath& path) {
  RepositoryRecord* found = nullptr;
  for (RepositoryRecord& record : summary.repositories)
    if (record.top.contains(path.parent()) && (found == nullptr || found->top.contains(record.top)))
      found = &record;
  return found;
}

}  // namespace

Status SandboxIgnores::note(const Rules& rules, const RelPath& path, const Node& reported) {
  if (!is_left_out_by_sandbox(rules, path, reported)) return {};
  const Rules::EntryType type = Rules::type_of(reported.mode);
  const bool is_tracked = rules.is_tracked(path, type);
  const bool has_marker = static_cast<Reason>(reported.error) == Reason::kDependencies;
  if (is_tracked && !has_marker) {
    // The agent enters a folder for any tracked name in it, and then reports its entries in turn.
    const Result<RelPath> file = type == Rules::EntryType::kFolder ? path.child(".git") : path;
    if (file && tracked_.insert(*file).second) hides_tracked_ = true;
  } else if ((is_tracked || !has_marker) && once_recorded_.size() < kMaxOnceRecorded &&
             TRY(has_recorded_file(path))) {
    once_recorded_.insert(path);
    has_once_recorded_ = true;
  }
  return {};
}

Result<bool> SandboxIgnores::has_recorded_file(const RelPath& top) {
  bool found = false;
  TRY(history_.paths().for_each(top, [&](const RelPath&, const PathRecord& record) {
    found = record.newest.has_content();
    return !found;
  }));
  return found;
}

RuleSet SandboxIgnores::rules_for_agent(const Rules& rules) {
  hides_tracked_ = false;
  RuleSet source = rules.source();
  std::map<RepositoryRecord*, std::string> added;
  for (const RelPath& path : tracked_) {
    RepositoryRecord* record = work_tree_around(source.git, path);
    if (record == nullptr) continue;
    const size_t start = record->top.is_root() ? 0 : record->top.str().size() + 1;
    added[record].append(path.str(), start).push_back('\0');
  }
  for (auto& [record, names] : added)
    record->tracked += shorten_tracked(std::move(names), kMaxAddedTrackedBytes / added.size());
  return source;
}

Result<std::vector<RelPath>> SandboxIgnores::once_recorded(const Rules& rules) {
  std::vector<RelPath> paths;
  for (const RelPath& path : once_recorded_) {
    const PathRecord record = TRY(history_.paths().at(path));
    if (is_left_out_by_sandbox(rules, path, record.reported())) paths.push_back(path);
  }
  once_recorded_ = {paths.begin(), paths.end()};
  has_once_recorded_ = !paths.empty();
  return paths;
}

}  // namespace hermitfs::history
