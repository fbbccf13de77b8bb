#pragma once

#include <optional>
#include <string>

#include "backends/backend.h"

namespace hermitfs {

// Tells which folder, if any, is at one path in a sandbox. It has a connection of its own, made at
// the first look, and must not outlive the backend.
class FolderProbe {
 public:
  FolderProbe(Backend& backend, const SandboxRecord& record, const std::string& path);

  Result<std::optional<FileId>> look();

 private:
  Link link_;
  bool opened_ = false;
};

}  // namespace hermitfs
