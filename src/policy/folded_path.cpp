#include "policy/folded_path.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace hermitfs {

std::string fold_case(std::string_view text) {
  constexpr std::pair<std::string_view, std::string_view> kTakenForAscii[] = {
      {"\u00df", "ss"},  {"\u1e9e", "ss"}, {"\u017f", "s"},  {"\u212a", "k"},
      {"\ufb00", "ff"},  {"\ufb01", "fi"}, {"\ufb02", "fl"}, {"\ufb03", "ffi"},
      {"\ufb04", "ffl"}, {"\ufb05", "st"}, {"\ufb06", "st"},
  };
  std::string folded = to_lower(text);
  if (std::ranges::none_of(folded, [](unsigned char byte) { return byte >= 0x80; })) return folded;
  for (const auto& [letter, ascii] : kTakenForAscii)
    for (size_t at = 0; (at = folded.find(letter, at)) != std::string::npos;)
      folded.replace(at, letter.size(), ascii);
  return folded;
}

FoldedPath::FoldedPath(std::string_view path, bool folds)
    : text_(folds ? fold_case(path) : std::string(path)) {
  names_.reserve(std::ranges::count(text_, '/') + 1);
  std::ranges::replace(text_, '/', '\0');
  for (size_t start = 0; start < text_.size(); start += names_.back().size() + 1)
    names_.emplace_back(text_.c_str() + start);
}

}  // namespace hermitfs
