#pragma once

#include <compare>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace hermitfs {

// A path below some root, as bytes; empty means the root. The check is lexical, so symlinks can
// still escape: always open it through a PinnedTree.
class RelPath {
 public:
  static constexpr size_t kMaxName = 255;
  static constexpr size_t kMaxLength = 4095;

  RelPath() = default;
  static Result<RelPath> parse(std::string text);
  static Status check_name(std::string_view name);

  Result<RelPath> child(std::string_view name) const;
  // The root is its own parent, and its name is empty.
  RelPath parent() const;
  std::string_view name() const;
  std::vector<std::string_view> names() const;
  size_t depth() const;
  bool is_root() const { return text_.empty(); }
  // True for this path and for all below it.
  bool contains(const RelPath& other) const;
  // This path after `from`, which must contain it, was renamed to `to`.
  Result<RelPath> moved(const RelPath& from, const RelPath& to) const;

  const std::string& str() const { return text_; }

  bool operator==(const RelPath&) const = default;
  // Depth first: in an ordered container a folder is followed directly by all that it contains.
  std::strong_ordering operator<=>(const RelPath& other) const;

 private:
  explicit RelPath(std::string text) : text_(std::move(text)) {}
  std::string text_;
};

}  // namespace hermitfs

template <>
struct std::hash<hermitfs::RelPath> {
  size_t operator()(const hermitfs::RelPath& path) const {
    return std::hash<std::string>()(path.str());
  }
};
