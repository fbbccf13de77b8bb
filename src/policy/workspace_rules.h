#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/mutex.h"
#include "policy/rule_inputs.h"
#include "policy/rules.h"

namespace hermitfs {

// The rules of one folder on the host, bound to that folder: from its .hermitignore and from git.
// A repository in a subfolder counts from the first time that a path in it is judged. Thread-safe.
class WorkspaceRules {
 public:
  // `root` has been through realpath. It need not exist.
  WorkspaceRules(std::string root, bool root_is_home)
      : root_(std::move(root)), root_is_home_(root_is_home) {}

  // As the files stand now; it costs a few stat calls for each repository while they are unchanged.
  // An unreadable or malformed .hermitignore is an error, and nothing may cross until it is mended.
  Result<Rules> current() { return refreshed(Use::kBothSides); }
  // Likewise, for rules that are not sent to the agent. It spares making their GitSummary.
  Result<Rules> current_on_host() { return refreshed(Use::kHost); }
  // Checks only as much as it takes to tell what is each side's own.
  Result<Rules> current_for_reading() { return refreshed(Use::kReading); }
  // Changes when a verdict may have, for another cause than git's index and the entries that
  // steers_rules() names. It costs as much as current_on_host(), and is 0 while that fails.
  uint64_t outer_revision();

 private:
  enum class Use { kReading, kHost, kBothSides };
  class HostGit;

  Result<Rules> refreshed(Use use);
  Status read_own_files() REQUIRES(mutex_);
  void guard_if_linked(const std::filesystem::path& name, std::vector<RelPath>& guarded)
      REQUIRES(mutex_);
  Status compile(GitSummary summary) REQUIRES(mutex_);
  GitSummary summarise_git() const REQUIRES(mutex_);

  const std::string root_;
  const bool root_is_home_;

  Mutex mutex_;
  // Null while the root does not exist.
  std::shared_ptr<HostGit> git_ GUARDED_BY(mutex_);
  std::shared_ptr<TreeFacts> facts_ GUARDED_BY(mutex_);
  RuleSet own_rules_ GUARDED_BY(mutex_);  // those that do not come from git
  RuleInputs inputs_ GUARDED_BY(mutex_);  // of own_rules_; .hermitignore comes first
  std::optional<Rules> rules_ GUARDED_BY(mutex_);
  // The revisions that the rules, and their GitSummary, were made from.
  uint64_t compiled_at_ GUARDED_BY(mutex_) = 0;
  uint64_t summarised_at_ GUARDED_BY(mutex_) = 0;
  uint64_t compilations_ GUARDED_BY(mutex_) = 0;
};

}  // namespace hermitfs
