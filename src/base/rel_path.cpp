#include "base/rel_path.h"

#include <algorithm>
#include <cstring>

namespace hermitfs {
namespace {
Error path_too_long() { return {ENAMETOOLONG, "a path is longer than 4095 bytes"}; }
}  // namespace

Status RelPath::check_name(std::string_view name) {
  if (name.size() > kMaxName) return Error{ENAMETOOLONG, "a name is longer than 255 bytes"};
  if (name.empty() || name == "." || name == ".." || name.find('/') != std::string_view::npos ||
      name.find('\0') != std::string_view::npos)
    return Error{EINVAL, "a name is empty, '.' or '..', or holds '/' or NUL"};
  return {};
}

Result<RelPath> RelPath::parse(std::string text) {
  if (text.size() > kMaxLength) return path_too_long();
  RelPath path(std::move(text));
  for (const std::string_view name : path.names()) TRY(check_name(name));
  return path;
}

Result<RelPath> RelPath::child(std::string_view name) const {
  TRY(check_name(name));
  std::string text = text_;
  if (!is_root()) text += '/';
  text += name;
  if (text.size() > kMaxLength) return path_too_long();
  return RelPath(std::move(text));
}

RelPath RelPath::parent() const {
  const size_t slash = text_.rfind('/');
  return slash == std::string::npos ? RelPath() : RelPath(text_.substr(0, slash));
}

std::string_view RelPath::name() const {
  return std::string_view(text_).substr(text_.rfind('/') + 1);  // npos + 1 is 0
}

std::vector<std::string_view> RelPath::names() const {
  std::vector<std::string_view> names;
  names.reserve(depth());
  for (size_t start = 0; !is_root() && start <= text_.size();) {
    const size_t end = std::min(text_.find('/', start), text_.size());
    names.push_back(std::string_view(text_).substr(start, end - start));
    start = end + 1;
  }
  return names;
}

size_t RelPath::depth() const {
  return is_root() ? 0 : 1 + std::count(text_.begin(), text_.end(), '/');
}

bool RelPath::contains(const RelPath& other) const {
  return is_root() || (other.text_.starts_with(text_) &&
                       (other.text_.size() == text_.size() || other.text_[text_.size()] == '/'));
}

Result<RelPath> RelPath::moved(const RelPath& from, const RelPath& to) const {
  if (*this == from) return to;
  const std::string rest = text_.substr(from.is_root() ? 0 : from.text_.size() + 1);
  return parse(to.is_root() ? rest : to.text_ + '/' + rest);
}

std::strong_ordering RelPath::operator<=>(const RelPath& other) const {
  const char* mine = text_.c_str();
  const char* theirs = other.text_.c_str();
  constexpr size_t kWord = 8;  // neighbours in a map share most of their text
  for (size_t left = std::min(text_.size(), other.text_.size());
       left >= kWord && std::memcmp(mine, theirs, kWord) == 0; left -= kWord)
    mine += kWord, theirs += kWord;
  while (*mine != '\0' && *mine == *theirs) ++mine, ++theirs;
  const auto rank = [](unsigned char byte) { return byte == 0 ? 0 : byte == '/' ? 1 : byte + 1; };
  return rank(*mine) <=> rank(*theirs);
}

}  // namespace hermitfs
