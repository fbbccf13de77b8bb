#pragma once

// Changes as text, in the formats of `git diff`.

#include <functional>
#include <string>
#include <vector>

#include "history/version.h"

namespace hermitfs::history {

struct FileChange {
  RelPath path;
  Node before;
  Node after;
};

enum class PatchLine { kHeader, kHunkHeader, kAdded, kDeleted, kPlain };

struct PatchOptions {
  enum class Style { kPatch, kStat, kNameStatus };

  Style style = Style::kPatch;
  bool binary = false;  // gives binary files' changes, instead of only saying that they differ
  std::function<Result<std::string>(const RelPath&, const Node&)> read;
  // Gets each line, without its newline. It may hold any other byte.
  std::function<Status(PatchLine, std::string_view)> write;
  // Is told of each file that is left out, because a version could not be read.
  std::function<void(const RelPath&, const Error&)> on_unreadable;
};

// As git does, it shows no folders, and of a mode only whether the owner may run the file.
Status write_patch(std::vector<FileChange> changes, const PatchOptions& options);

}  // namespace hermitfs::history
