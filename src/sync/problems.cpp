#include "sync/problems.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "sync/side.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kNoticesPerTopic = 20;

// In the order of Problem::Topic.
constexpr const char* kTopicLabels[] = {"conflict",   "held",       "left out",
                                        "not synced", "left alone", "on its way"};

// The rules that have been met, by the path that each matched.
using RuleMatches = std::map<RelPath, LeftOut>;

std::vector<LeftOut> allowable_first(const RuleMatches& matches) {
  std::vector<LeftOut> paths;
  for (const auto& [path, left] : matches) paths.push_back(left);
  std::ranges::stable_partition(paths, [](const LeftOut& left) { return !left.allow.empty(); });
  return paths;
}

std::string held_notice(const RuleMatches& matches, const std::string& pull_command) {
  std::vector<LeftOut> paths = allowable_first(matches);
  const std::string line =
      fmt::format("held: {}: {}", name_some(paths, paths.size()),
                  paths.size() == 1 ? paths.front().why : "the host's tools may act on them");
  std::erase_if(paths, [](const LeftOut& left) { return left.allow.empty(); });
  if (paths.empty()) return line;
  return fmt::format("{}; to accept: {} --{}", line, pull_command, quote_some(paths));
}

std::string left_out_notice(const RuleMatches& matches) {
  const std::vector<LeftOut> paths = allowable_first(matches);
  if (paths.size() == 1) return "left out: " + paths.front().text();
  const std::string line =
      fmt::format("left out: {}: each side keeps its own", name_some(paths, paths.size()));
  if (paths.front().allow.empty()) return line;
  return line + " (to allow the first, add to .hermitignore: " + paths.front().allow + ")";
}

}  // namespace

void Problems::set(const RelPath& path, Problem problem) {
  const Lock lock(mutex_);
  Problem& standing = standing_[path];
  if (standing == problem) return;
  // A failure stays listed while it is being retried.
  if (problem.topic == Problem::Topic::kOnItsWay && standing.fails_sync) return;
  standing = std::move(problem);
  unshown_.erase(path);
  repeated_.erase(path);
  if (!standing.quiet) (standing.fails_sync ? repeated_ : unshown_).insert(path);
}

void Problems::clear(const RelPath& path) {
  const Lock lock(mutex_);
  if (standing_.erase(path) == 0) return;
  unshown_.erase(path);
  repeated_.erase(path);
}

void Problems::set_summary(std::string line) {
  const Lock lock(mutex_);
  summary_ = std::move(line);
}

void Problems::set_pull_command(std::string command) {
  const Lock lock(mutex_);
  pull_command_ = std::move(command);
}

void Problems::announce(std::string line, bool fails_sync) {
  const Lock lock(mutex_);
  if (fails_sync) announced_.in_sync = false;
  std::vector<std::string>& lines = announced_.lines;
  if (std::ranges::find(lines, line) != lines.end()) return;
  if (lines.size() < kNoticesPerTopic)
    lines.push_back(std::move(line));
  else
    ++more_announced_;
}

Problems::Notices Problems::take_notices() {
  const Lock lock(mutex_);
  Notices notices = std::exchange(announced_, {});
  if (!repeated_.empty() || !summary_.empty()) notices.in_sync = false;
  if (!summary_.empty()) notices.lines.push_back(summary_);
  size_t more = std::exchange(more_announced_, 0);
  std::map<Problem::Topic, size_t> told;
  RuleMatches held;
  RuleMatches left_out;
  const auto tell = [&](const RelPath& path) REQUIRES(mutex_) {
    const Problem& problem = standing_.at(path);
    if (problem.rule)
      (problem.topic == Problem::Topic::kHeld ? held : left_out)
          .try_emplace(problem.rule->path, *problem.rule);
    else if (++told[problem.topic] > kNoticesPerTopic)
      ++more;
    else
      notices.lines.push_back(fmt::format("{}: {}: {}",
                                          kTopicLabels[static_cast<size_t>(problem.topic)],
                                          printable(path.str()), problem.reason));
  };
  std::ranges::for_each(repeated_, tell);
  std::ranges::for_each(std::exchange(unshown_, {}), tell);
  if (!held.empty()) notices.lines.push_back(held_notice(held, pull_command_));
  if (!left_out.empty()) notices.lines.push_back(left_out_notice(left_out));
  if (more > 0) notices.lines.push_back(fmt::format("and {} more like these", more));
  return notices;
}

std::vector<std::pair<RelPath, std::string>> Problems::list(Problem::Topic topic,
                                                            size_t most) const {
  const Lock lock(mutex_);
  std::vector<std::pair<RelPath, std::string>> found;
  for (const auto& [path, problem] : standing_)
    if (problem.topic == topic && found.size() < most) found.emplace_back(path, problem.reason);
  return found;
}

std::string place_of(Role role) { return role == Role::kHost ? "on the host" : "in the sandbox"; }

Problem problem_of_verdict(const RelPath& path, const Verdict& verdict) {
  LeftOut rule = explain(path, verdict);
  return {.topic = verdict.goes_up() ? Problem::Topic::kHeld : Problem::Topic::kLeftOut,
          .reason = rule.reason(),
          .rule = std::move(rule)};
}

Problem problem_of_failure(Role to, const Error& error) {
  if (error.code == kInUse)
    return {Problem::Topic::kFailed,
            place_of(to) + ", " + error.message + "; the other side's change waits until that ends",
            true};
  if (to == Role::kHost && (error.code == kRefused || error.code == EDQUOT))
    return {Problem::Topic::kHeld, error.message, error.code == EDQUOT};
  return {Problem::Topic::kFailed, "it was not stored " + place_of(to) + ": " + error.message,
          true};
}

}  // namespace hermitfs::sync
