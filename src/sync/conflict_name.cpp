#include "sync/conflict_name.h"

#include <algorithm>

#include "sync/temp_file.h"

namespace hermitfs::sync {
namespace {

constexpr std::string_view kConflictMark = ".conflict-";
constexpr size_t kMinTagLength = 12;

}  // namespace

Result<RelPath> conflict_path(const RelPath& path, std::string_view tag) {
  const std::string_view name = path.name();
  size_t kept = std::min(name.size(), RelPath::kMaxName - kConflictMark.size() - tag.size());
  const auto splits_character = [&] { return kept < name.size() && (name[kept] & 0xC0) == 0x80; };
  while (kept > 0 && splits_character()) --kept;
  return path.parent().child(std::string(name.substr(0, kept)).append(kConflictMark).append(tag));
}

Result<RelPath> unique_conflict_path(const RelPath& path) {
  return conflict_path(path, unique_tag());
}

bool is_conflict_name(std::string_view name) {
  const size_t mark = name.rfind(kConflictMark);
  if (mark == std::string_view::npos) return false;
  const std::string_view tag = name.substr(mark + kConflictMark.size());
  return tag.size() >= kMinTagLength && tag.find_first_not_of("0123456789abcdef-") == tag.npos;
}

}  // namespace hermitfs::sync
