#include "sync/problems.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kNoticesPerTopic = 20;

const char* label_of(Problem::Topic topic) {
  switch (topic) {
    case Problem::Topic::kConflict:
      return "conflict";
    case Problem::Topic::kHeld:
      return "held";
    case Problem::Topic::kLeftOut:
      return "left out";
    case Problem::Topic::kFailed:
      return "not synced";
    case Problem::Topic::kLeftAlone:
      return "left alone";
    case Problem::Topic::kOnItsWay:
      return "on its way";
  }
  return "";
}

}  // namespace

void Problems::set(const RelPath& path, Problem problem) {
  const std::lock_guard lock(mutex_);
  Problem& standing = standing_[path];
  if (standing == problem) return;
  // That it is being tried again does not end a failure.
  if (problem.topic == Problem::Topic::kOnItsWay && standing.unsettling) return;
  standing = std::move(problem);
  unshown_.erase(path);
  repeated_.erase(path);
  if (!standing.quiet) (standing.unsettling ? repeated_ : unshown_).insert(path);
}

void Problems::clear(const RelPath& path) {
  const std::lock_guard lock(mutex_);
  if (standing_.erase(path) == 0) return;
  unshown_.erase(path);
  repeated_.erase(path);
}

void Problems::set_summary(std::string line) {
  const std::lock_guard lock(mutex_);
  summary_ = std::move(line);
}

void Problems::announce(std::string line, bool unsettling) {
  const std::lock_guard lock(mutex_);
  if (unsettling) announced_.settled = false;
  std::vector<std::string>& notices = announced_.notices;
  if (std::ranges::find(notices, line) != notices.end()) return;
  if (notices.size() < kNoticesPerTopic)
    notices.push_back(std::move(line));
  else
    ++more_announced_;
}

Problems::News Problems::take_news() {
  const std::lock_guard lock(mutex_);
  News news = std::exchange(announced_, {});
  if (!repeated_.empty() || !summary_.empty()) news.settled = false;
  if (!summary_.empty()) news.notices.push_back(summary_);
  size_t more = std::exchange(more_announced_, 0);
  std::map<Problem::Topic, size_t> told;
  const auto tell = [&](const RelPath& path) {
    const Problem& problem = standing_.at(path);
    if (++told[problem.topic] > kNoticesPerTopic)
      ++more;
    else
      news.notices.push_back(fmt::format("{}: {}: {}", label_of(problem.topic),
                                         printable(path.str()), problem.reason));
  };
  std::ranges::for_each(repeated_, tell);
  std::ranges::for_each(std::exchange(unshown_, {}), tell);
  if (more > 0) news.notices.push_back(fmt::format("and {} more like these", more));
  return news;
}

std::vector<std::pair<RelPath, std::string>> Problems::list(Problem::Topic topic,
                                                            size_t most) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::pair<RelPath, std::string>> found;
  for (const auto& [path, problem] : standing_)
    if (problem.topic == topic && found.size() < most) found.emplace_back(path, problem.reason);
  return found;
}

}  // namespace hermitfs::sync
