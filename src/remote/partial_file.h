#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// A private file on the host that appears under its name only once it is whole. The destructor
// removes one that was not published.
class PartialFile {
 public:
  // Also removes what killed writers left in that folder.
  static Result<std::unique_ptr<PartialFile>> create(const std::filesystem::path& path);
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile();

  int fd() const { return fd_.get(); }
  Status publish();
  // As publish(), and it survives a crash of the machine.
  Status publish_durably();

 private:
  PartialFile() = default;

  std::filesystem::path path_;
  std::string temporary_;
  UniqueFd fd_;  // locked, to show that its writer lives
};

}  // namespace hermitfs
