#include "policy/symlink_rule.h"

#include <algorithm>
#include <vector>

namespace hermitfs {
namespace {

// Splits a path, and drops its empty and "." components.
std::vector<std::string_view> split_components(std::string_view path) {
  std::vector<std::string_view> parts;
  while (!path.empty()) {
    const std::string_view part = path.substr(0, path.find('/'));
    if (!part.empty() && part != ".") parts.push_back(part);
    path.remove_prefix(std::min(path.size(), part.size() + 1));
  }
  return parts;
}

std::optional<std::string> made_relative(const RelPath& folder, std::string_view target,
                                         std::string_view root) {
  const auto parts = split_components(target);
  const auto root_parts = split_components(root);
  const auto [inside, unmatched] =
      std::mismatch(parts.begin(), parts.end(), root_parts.begin(), root_parts.end());
  if (!root.starts_with('/') || unmatched != root_parts.end() ||
      std::count(inside, parts.end(), "..") > 0)
    return std::nullopt;

  const auto names = folder.names();
  auto [down, up] = std::mismatch(inside, parts.end(), names.begin(), names.end());
  std::string relative;
  for (; up != names.end(); ++up) relative += "../";
  for (; down != parts.end(); ++down) relative.append(*down) += '/';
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
  const auto parts = split_components(target);
  const auto first_name =
      std::find_if(parts.begin(), parts.end(), [](auto part) { return part != ".."; });
  if (static_cast<size_t>(first_name - parts.begin()) > folder.depth() ||
      std::count(first_name, parts.end(), "..") > 0)
    return std::nullopt;
  return std::string(target);
}

}  // namespace hermitfs
