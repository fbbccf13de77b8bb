#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace hermitfs {

// Lower case. The few other letters that a case-insensitive disk takes for ASCII ones (the Kelvin
// sign, the long s, some ligatures) become those, so that no spelling slips past a rule.
std::string fold_case(std::string_view text);

// Names in folded case. A NUL follows each, so its data() may be passed to C.
using FoldedNames = std::span<const std::string_view>;

class FoldedPath {
 public:
  // Without `folds`, the names stay as they are spelled.
  explicit FoldedPath(std::string_view path, bool folds = true);
  FoldedPath(const FoldedPath&) = delete;
  FoldedPath& operator=(const FoldedPath&) = delete;

  FoldedNames names() const { return names_; }

 private:
  std::string text_;
  std::vector<std::string_view> names_;  // into text_
};

}  // namespace hermitfs
