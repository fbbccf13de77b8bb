#include "sync/remarks.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kNoticesPerTopic = 20;

const char* label_of(Remark::Topic topic) {
  switch (topic) {
    case Remark::Topic::kConflict:
      return "conflict";
    case Remark::Topic::kHeld:
      return "held";
    case Remark::Topic::kLeftOut:
      return "left out";
    case Remark::Topic::kFailed:
      return "not synced";
    case Remark::Topic::kLeftAlone:
      return "left alone";
    case Remark::Topic::kOnItsWay:
      return "on its way";
  }
  return "";
}

}  // namespace

void Remarks::set(const RelPath& path, Remark remark) {
  const std::lock_guard lock(mutex_);
  Remark& standing = standing_[path];
  if (standing == remark) return;
  // That it is being tried again does not end a failure.
  if (remark.topic == Remark::Topic::kOnItsWay && standing.unsettling) return;
  standing = std::move(remark);
  unshown_.erase(path);
  repeated_.erase(path);
  if (!standing.quiet) (standing.unsettling ? repeated_ : unshown_).insert(path);
}

void Remarks::clear(const RelPath& path) {
  const std::lock_guard lock(mutex_);
  if (standing_.erase(path) == 0) return;
  unshown_.erase(path);
  repeated_.erase(path);
}

void Remarks::set_summary(std::string line) {
  const std::lock_guard lock(mutex_);
  summary_ = std::move(line);
}

void Remarks::announce(std::string line, bool unsettling) {
  const std::lock_guard lock(mutex_);
  if (unsettling) announced_.settled = false;
  std::vector<std::string>& notices = announced_.notices;
  if (std::ranges::find(notices, line) != notices.end()) return;
  if (notices.size() < kNoticesPerTopic)
    notices.push_back(std::move(line));
  else
    ++more_announced_;
}

Remarks::News Remarks::take_news() {
  const std::lock_guard lock(mutex_);
  News news = std::exchange(announced_, {});
  if (!repeated_.empty() || !summary_.empty()) news.settled = false;
  if (!summary_.empty()) news.notices.push_back(summary_);
  size_t more = std::exchange(more_announced_, 0);
  std::map<Remark::Topic, size_t> told;
  const auto tell = [&](const RelPath& path) {
    const Remark& remark = standing_.at(path);
    if (++told[remark.topic] > kNoticesPerTopic)
      ++more;
    else
      news.notices.push_back(
          fmt::format("{}: {}: {}", label_of(remark.topic), printable(path.str()), remark.reason));
  };
  std::ranges::for_each(repeated_, tell);
  std::ranges::for_each(std::exchange(unshown_, {}), tell);
  if (more > 0) news.notices.push_back(fmt::format("and {} more like these", more));
  return news;
}

std::vector<std::pair<RelPath, std::string>> Remarks::list(Remark::Topic topic, size_t most) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::pair<RelPath, std::string>> found;
  for (const auto& [path, remark] : standing_)
    if (remark.topic == topic && found.size() < most) found.emplace_back(path, remark.reason);
  return found;
}

}  // namespace hermitfs::sync
