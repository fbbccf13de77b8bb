#include "policy/workspace_rules.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/codec.h"
#include "base/maps.h"
#include "base/text.h"
#include "policy/host_repository.h"
#include "policy/tree_facts.h"

namespace hermitfs {
namespace {

// With the largest .hermitignore, the summary still fits one message.
constexpr size_t kMaxSummaryBytes = 768 << 10;

// Cuts the summary to its limit. The tracked paths come first: without them the agent would leave
// out what should cross, and without the rest it only lists paths that the host then refuses.
void fit_summary(GitSummary& summary) {
  constexpr size_t kPerItem = 64;
  summary.uncut = Digest::of(encode(summary));
  size_t room = kMaxSummaryBytes;
  const auto fits = [&](size_t bytes) {
    const bool has_room = bytes + kPerItem <= room;
    if (has_room) room -= bytes + kPerItem;
    return has_room;
  };
  const size_t share = kMaxSummaryBytes / 2 / summary.repositories.size();
  for (RepositoryRecord& record : summary.repositories)
    record.tracked = shorten_tracked(std::move(record.tracked), share);
  std::erase_if(summary.repositories, [&](const RepositoryRecord& record) {
    return !fits(record.top.str().size() + record.tracked.size() + record.problem.size());
  });
  for (RepositoryRecord& record : summary.repositories)
    std::erase_if(record.outer_files, [&](const IgnoreText& text) { return !fits(text.size()); });
  std::erase_if(summary.edited_files, [&](const GitSummary::EditedFile& file) {
    return !fits(encode(file).size() + kPerItem * file.earlier.size());
  });
}

bool ignores_alike(const RepositoryRecord& a, const RepositoryRecord& b) {
  return a.prefix == b.prefix && a.ignore_case == b.ignore_case && a.outer_files == b.outer_files &&
         a.top_ignored_by == b.top_ignored_by;
}

}  // namespace

// The repositories that have been met in the workspace, and the record of the sandboxes' edits.
class WorkspaceRules::HostGit final : public GitSource {
 public:
  HostGit(std::string root, const FileId& root_id)
      : root_(std::move(root)), edits_(std::make_shared<IgnoreEdits>(root_, root_id)) {}

  std::shared_ptr<const Repository> repository_at(const RelPath& folder, bool has_git_entry,
                                                  uint64_t generation) override {
    if (!has_git_entry && !folder.is_root()) return nullptr;
    const Lock lock(mutex_);
    Known& known = known_[folder];
    if (std::exchange(known.generation, generation) != generation &&
        !known.repository.is_current(false))
      read(folder, known);
    return known.repository.rules;
  }

  std::shared_ptr<const Repository> with_current_index(std::shared_ptr<const Repository> outdated,
                                                       uint64_t generation) override {
    const RelPath& top = outdated->record().top;
    const Lock lock(mutex_);
    Known* const known = find_ptr(known_, top);
    if (known == nullptr) return outdated;
    if (std::exchange(known->index_generation, generation) != generation &&
        !known->repository.index_input.are_unchanged())
      read(top, *known);
    return known->repository.rules ? known->repository.rules : outdated;
  }

  std::vector<std::string> earlier_versions(const RelPath& folder,
                                            const std::string& current) override {
    const std::filesystem::path file = std::filesystem::path(root_) / folder.str() / kGitIgnoreName;
    return edits_->earlier_versions(file, current);
  }

  Guards guards_at(const RelPath& folder) override {
    const Lock lock(mutex_);
    const auto found = known_.find(folder);
    if (found == known_.end()) return {};
    return {found->second.repository.hook_paths, found->second.repository.protected_paths};
  }

  uint64_t edits_revision() override { return edits_->revision(); }

  Result<std::shared_ptr<void>> begin_edit(const RelPath& file) override {
    return edits_->begin(root_ + '/' + file.str());
  }

  IgnoreEdits& edits() const { return *edits_; }

  // Checks every repository that is known.
  void refresh(bool with_index) {
    edits_->refresh();
    const Lock lock(mutex_);
    known_.try_emplace({});
    for (auto next = known_.begin(); next != known_.end();) {
      const auto entry = next++;
      const RelPath& top = entry->first;
      const HostRepository& repository = entry->second.repository;
      if (repository.is_current(with_index) && repository.other_inputs.are_unchanged()) continue;
      if (top.is_root() || RuleInputs::File::of(root_ + '/' + top.str() + "/.git").inode != 0) {
        read(top, entry->second);
      } else {
        known_.erase(entry);
        ++revision_;
      }
    }
  }

  uint64_t revision() {
    const Lock lock(mutex_);
    return revision_;
  }

  // As revision(), without the tracked paths and the first reading of each repository.
  uint64_t ignore_revision() {
    const Lock lock(mutex_);
    return ignore_revision_;
  }

  void add_guards(RuleSet& rules) {
    const Lock lock(mutex_);
    for (const auto& [top, known] : known_) {
      std::ranges::copy(known.repository.hook_paths, std::back_inserter(rules.hook_paths));
      std::ranges::copy(known.repository.protected_paths,
                        std::back_inserter(rules.protected_paths));
    }
  }

  // The root's comes first.
  std::vector<std::shared_ptr<const Repository>> repositories() {
    const Lock lock(mutex_);
    std::vector<std::shared_ptr<const Repository>> found;
    for (const auto& [top, known] : known_)
      if (known.repository.rules) found.push_back(known.repository.rules);
    return found;
  }

 private:
  struct Known {
    HostRepository repository{.rests_on_index = true};  // so that it is read
    uint64_t generation = 0;
    uint64_t index_generation = 0;
    bool is_read = false;
  };

  // git rewrites its index far more often than the list of tracked paths changes.
  void read(const RelPath& top, Known& entry) REQUIRES(mutex_) {
    HostRepository& known = entry.repository;
    HostRepository latest = HostRepository::read(root_, top, *edits_);
    const bool is_alike = latest.rules && known.rules
                              ? ignores_alike(latest.rules->record(), known.rules->record())
                              : latest.rules == known.rules;
    if (std::exchange(entry.is_read, true) && !is_alike) ++ignore_revision_;
    if (latest.rules && known.rules && latest.rules->record() == known.rules->record())
      latest.rules = known.rules;
    if (latest.rules != known.rules || latest.hook_paths != known.hook_paths ||
        latest.protected_paths != known.protected_paths)
      ++revision_;
    known = std::move(latest);
  }

  const std::string root_;
  const std::shared_ptr<IgnoreEdits> edits_;
  Mutex mutex_;
  std::map<RelPath, Known> known_ GUARDED_BY(mutex_);
  uint64_t revision_ GUARDED_BY(mutex_) = 0;
  uint64_t ignore_revision_ GUARDED_BY(mutex_) = 0;
};

Status WorkspaceRules::read_own_files() {
  inputs_ = {};
  own_rules_ = {.root_is_home = root_is_home_};
  const std::filesystem::path file = std::filesystem::path(root_) / ".hermitignore";
  auto text = inputs_.read(file, IgnorePatterns::kMaxText);
  std::error_code ignored;
  const bool linked = std::filesystem::is_symlink(file, ignored);
  if (text.code() != ENOENT || linked)
    own_rules_.ignore_text = TRY(std::move(text).within(printable(file.native())));
  if (linked) guard_path(root_, file, own_rules_.protected_paths);

  for (const char* name :
       {".envrc", ".mcp.json", ".openclaw", "hooks", "git-hooks", ".vscode/tasks.json",
        ".claude/settings.json", ".claude/settings.local.json"})
    guard_if_linked(name, own_rules_.hook_paths);
  for (const char* name : {"crabbox.yaml", ".crabbox.yaml"})
    guard_if_linked(name, own_rules_.protected_paths);
  return {};
}

// If the host has made a guarded name or its folder a symlink, the link's target is guarded too.
void WorkspaceRules::guard_if_linked(const std::filesystem::path& name,
                                     std::vector<RelPath>& guarded) {
  std::filesystem::path path = root_;
  for (const std::filesystem::path& part : name) {
    path /= part;
    const RuleInputs::File& input = inputs_.add(path);
    if (input.link_inode != 0) {
      std::error_code ignored;
      path = path.parent_path() / std::filesystem::read_symlink(path, ignored);
      guard_path(root_, part == name.filename() ? path : path / name.filename(), guarded);
    }
    if (input.inode == 0) return;
  }
}

Status WorkspaceRules::compile(GitSummary summary) {
  RuleSet source = own_rules_;
  source.git = std::move(summary);
  if (git_) {
    compiled_at_ = git_->revision();
    git_->add_guards(source);
  }
  if (rules_ && source == rules_->source()) return {};
  rules_ = TRY(Rules::compile(std::move(source), facts_));
  ++compilations_;
  return {};
}

uint64_t WorkspaceRules::outer_revision() {
  if (!refreshed(Use::kHost)) return 0;
  const Lock lock(mutex_);
  return compilations_ + (git_ ? git_->ignore_revision() + git_->edits_revision() : 0);
}

GitSummary WorkspaceRules::summarise_git() const {
  GitSummary summary;
  const std::vector<std::shared_ptr<const Repository>> repositories = git_->repositories();
  for (const std::shared_ptr<const Repository>& repository : repositories) {
    const RepositoryRecord& whole = repository->record();
    RepositoryRecord& record = summary.repositories.emplace_back(RepositoryRecord{
        whole.top, whole.prefix, whole.ignore_case, whole.outer_files, whole.top_ignored_by});
    const std::string start = whole.top.is_root() ? "" : whole.top.str() + '/';
    for (size_t at = 0; at < whole.tracked.size();) {
      const std::string_view inner = &whole.tracked[at];
      at += inner.size() + 1;
      const Result<RelPath> path = RelPath::parse(start + std::string(inner));
      if (!path) continue;
      const bool is_submodule = std::ranges::binary_search(
          repositories, *path, {}, [](const auto& each) -> auto& { return each->record().top; });
      using enum Rules::EntryType;
      if (rules_->exemption(*path, is_submodule ? kFolder : kFile).tracked)
        record.tracked.append(inner).push_back('\0');
    }
  }
  for (const RelPath& folder : git_->edits().folders()) {
    std::shared_ptr<const Repository> unused;
    const auto facts = facts_->folder(folder, repositories.front().get(), unused);
    if (facts->ignore_file && !facts->ignore_file->text().earlier.empty())
      summary.edited_files.push_back({folder, facts->ignore_file->text().earlier});
  }
  fit_summary(summary);
  return summary;
}

Result<Rules> WorkspaceRules::refreshed(Use use) {
  const Lock lock(mutex_);
  if (!git_) {
    if (const auto tree = PinnedTree::pin(root_)) {
      git_ = std::make_shared<HostGit>(root_, (*tree)->root_id());
      facts_ = std::make_shared<TreeFacts>(*tree, git_);
      rules_.reset();
    }
  }
  if (git_ && (use != Use::kReading || !rules_)) git_->refresh(use == Use::kBothSides);
  if (facts_) facts_->begin_generation();

  const bool has_changed = !rules_ || !inputs_.are_unchanged(use == Use::kReading ? 1 : SIZE_MAX);
  if (has_changed || (git_ && compiled_at_ != git_->revision())) {
    const std::string earlier_text = own_rules_.ignore_text;
    Status compiled = has_changed ? read_own_files() : Status();
    if (own_rules_.ignore_text != earlier_text) summarised_at_ = 0;
    if (compiled) compiled = compile(rules_ ? rules_->source().git : GitSummary());
    if (!compiled) {
      inputs_ = {};
      return compiled.error();
    }
  }
  if (use != Use::kBothSides || !git_) return *rules_;

  // Making the summary may meet repositories, and their paths belong in it too.
  const auto revision = [this]() REQUIRES(mutex_) {
    return git_->revision() + git_->edits_revision() + facts_->revision();
  };
  constexpr int kMaxSummaries = 4;
  for (int tries = 0; tries < kMaxSummaries && summarised_at_ != revision(); ++tries) {
    const uint64_t repositories_at = git_->revision();
    const GitSummary summary = summarise_git();
    if (repositories_at == git_->revision()) summarised_at_ = revision();
    TRY(compile(summary));
  }
  return *rules_;
}

}  // namespace hermitfs
