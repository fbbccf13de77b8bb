#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// A file (mode 0600) that is written under a temporary name and renamed into place by publish().
// The destructor removes one that was not published.
class AtomicFile {
 public:
  enum Durability {
    kVolatile,  // not synced: a power cut may leave an empty file, or the earlier one
    kDurable,
  };

  // Also removes the temporary files that killed writers left in the same folder.
  static Result<std::unique_ptr<AtomicFile>> create(const std::filesystem::path& path);
  ~AtomicFile();

  int fd() const { return fd_.get(); }
  Status publish(Durability durability);

 private:
  AtomicFile() = default;

  std::filesystem::path path_;
  std::string temporary_;
  UniqueFd fd_;  // flocked, so that others do not take the file for abandoned
};

Status write_atomically(const std::string& path, std::string_view bytes,
                        AtomicFile::Durability durability);

}  // namespace hermitfs
