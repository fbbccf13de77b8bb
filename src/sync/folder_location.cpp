#include "sync/folder_location.h"

#include <algorithm>

#include "base/io.h"

namespace hermitfs::sync {

FolderLocation FolderLocation::of(const std::string& path) {
  FolderLocation location{.boot_id = read_boot_id().value_or("")};
  for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/', end - 1)) {
    struct stat facts {};
    const bool found = ::stat((path.substr(0, end) + '/').c_str(), &facts) == 0;
    location.folders.push_back(found ? FileId{facts.st_dev, facts.st_ino} : FileId());
    if (end == 0) break;
  }
  return location;
}

bool FolderLocation::contains(const FolderLocation& other) const {
  if (boot_id != other.boot_id || boot_id.empty()) return false;
  return !folders.empty() && folders.front() != FileId() &&
         std::ranges::find(other.folders, folders.front()) != other.folders.end();
}

}  // namespace hermitfs::sync
