#include "sync/remarks.h"

#include <fmt/format.h>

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
  }
  return "";
}

}  // namespace

void Remarks::set(const RelPath& path, Remark remark) {
  const std::lock_guard lock(mutex_);
  Remark& standing = standing_[path];
  if (standing == remark) return;
  if (standing.unsettling) --unsettling_;
  standing = std::move(remark);
  if (standing.unsettling) ++unsettling_;
  if (standing.quiet)
    unshown_.erase(path);
  else
    unshown_.insert(path);
}

void Remarks::clear(const RelPath& path) {
  const std::lock_guard lock(mutex_);
  const auto removed = standing_.extract(path);
  if (!removed) return;
  if (removed.mapped().unsettling) --unsettling_;
  unshown_.erase(path);
}

void Remarks::announce(std::string line, bool unsettling) {
  const std::lock_guard lock(mutex_);
  if (unsettling) announced_.settled = false;
  if (announced_.notices.size() < kNoticesPerTopic)
    announced_.notices.push_back(std::move(line));
  else
    ++more_announced_;
}

Remarks::News Remarks::take_news() {
  const std::lock_guard lock(mutex_);
  News news = std::exchange(announced_, {});
  if (unsettling_ > 0) news.settled = false;
  size_t more = std::exchange(more_announced_, 0);
  std::map<Remark::Topic, size_t> told;
  for (const RelPath& path : std::exchange(unshown_, {})) {
    const Remark& remark = standing_.at(path);
    if (++told[remark.topic] > kNoticesPerTopic)
      ++more;
    else
      news.notices.push_back(
          fmt::format("{}: {}: {}", label_of(remark.topic), printable(path.str()), remark.reason));
  }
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
