#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// A private file that appears under its name only once it is whole. The destructor
// removes one that was not published.
class AtomicFile {
 public:
  enum Durability {
    kVolatile,  // a power cut may leave it empty, or the earlier one
    kDurable,
  };

  // Also removes what killed writers left in that folder.
  static Result<std::unique_ptr<AtomicFile>> create(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  int fd() const { return fd_.get(); }
  Status publish(Durability durability);

 private:
  AtomicFile() = default;

  std::filesystem::path path_;
  std::string temporary_;
  UniqueFd fd_;  // locked, to show that its writer lives
};

Status write_atomically(const std::string& path, std::string_view bytes,
                        AtomicFile::Durability durability);

}  // namespace hermitfs
