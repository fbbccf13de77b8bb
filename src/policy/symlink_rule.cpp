#include "policy/symlink_rule.h"

#include <algorithm>
#include <vector>

namespace hermitfs {
namespace {

// Without the empty and "." steps, which lead nowhere.
std::vector<std::string_view> steps_of(std::string_view path) {
  std::vector<std::string_view> steps;
  while (!path.empty()) {
    const std::string_view step = path.substr(0, path.find('/'));
    if (!step.empty() && step != ".") steps.push_back(step);
    path.remove_prefix(std::min(path.size(), step.size() + 1));
  }
  return steps;
}

std::optional<std::string> made_relative(const RelPath& folder, std::string_view target,
                                         std::string_view root) {
  const auto steps = steps_of(target);
  const auto root_steps = steps_of(root);
  const auto [inside, unmatched] =
      std::mismatch(steps.begin(), steps.end(), root_steps.begin(), root_steps.end());
  if (!root.starts_with('/') || unmatched != root_steps.end() ||
      std::count(inside, steps.end(), "..") > 0)
    return std::nullopt;

  const auto names = folder.names();
  auto [down, up] = std::mismatch(inside, steps.end(), names.begin(), names.end());
  std::string relative;
  for (; up != names.end(); ++up) relative += "../";
  for (; down != steps.end(); ++down) relative.append(*down) += '/';
  if (relative.empty()) return ".";
  relative.pop_back();
  return relative;
}

}  // namespace

std::optional<std::string> contained_target(const RelPath& link, std::string_view target,
                                            std::string_view root) {
  if (target.empty() || target.size() > RelPath::kMaxLength ||
      target.find('\0') != std::string_view::npos)
    return std::nullopt;
  const RelPath folder = link.parent();
  if (target.starts_with('/')) {
    auto relative = made_relative(folder, target, root);
    return relative && relative->size() <= RelPath::kMaxLength ? relative : std::nullopt;
  }
  // A ".." after a name is refused because that name may be a link itself.
  const auto steps = steps_of(target);
  const auto first_name =
      std::find_if(steps.begin(), steps.end(), [](auto step) { return step != ".."; });
  if (static_cast<size_t>(first_name - steps.begin()) > folder.depth() ||
      std::count(first_name, steps.end(), "..") > 0)
    return std::nullopt;
  return std::string(target);
}

}  // namespace hermitfs
