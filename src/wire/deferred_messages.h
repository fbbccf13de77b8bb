#pragma once

// Write-behind: changes that the mount has acknowledged before the sandbox has made them. The
// host's journal stores these records, and those that they contain, as they are sent.

#include <optional>
#include <string>
#include <vector>

#include "wire/file_messages.h"

namespace hermitfs {

// Deferred changes that may await their answers at one time.
inline constexpr size_t kMaxDeferred = 2048;

// Reasons for a refusal, beside the errors of the change itself.
inline constexpr int kRivalChange = ESTALE;
inline constexpr int kSourceChanged = EIDRM;  // of a link or a rename
inline constexpr int kNeedsRefused = ECANCELED;

namespace msg {

// Enough of a file's attributes to tell whether someone has changed or replaced it.
struct Seen {
  FileId id;
  Stamp stamp;
  uint32_t links = 0;
  uint32_t type = 0;
  HERMITFS_FIELDS(id, stamp, links, type)

  static Seen of(const Attr& attr) {
    return {attr.id, attr.stamp(), attr.links, attr.mode & S_IFMT};
  }
};

// What the host believes a name to lead to. With neither member, that is nothing.
struct Expected {
  uint64_t left_by = 0;  // the file as that deferred change has left it
  std::optional<Seen> seen;
  HERMITFS_FIELDS(left_by, seen)
};

struct DeferredOutcome {
  int refusal = 0;  // an errno
  // The file that the change was about, afterwards. A refusal has it if a part may be written.
  std::optional<Seen> left;
  // Absent if there was nothing to do: an earlier agent had made the change, or someone else had.
  std::optional<Effects> effects;
  HERMITFS_FIELDS(refusal, left, effects)
};

// One of `open`, `file_op` and `path_op`. It is made at most once, whichever mount sends it, and
// only if the sandbox is as the host expects. A handle numbered 0 is not kept open.
struct Deferred : Request<kFileMethods + 64, Delivery::kRepeatable, DeferredOutcome> {
  static constexpr bool kIsBatched = true;
  std::string journal;          // letters and digits
  uint64_t serial = 0;          // rises within that journal
  std::vector<uint64_t> needs;  // the changes that must have been made
  Expected target;              // at path()
  Expected source;              // at PathOp::from
  std::optional<Open> open;
  std::optional<FileOp> file_op;
  std::optional<PathOp> path_op;
  HERMITFS_FIELDS(journal, serial, needs, target, source, open, file_op, path_op)

  Handle* handle() { return open ? &open->handle : file_op ? &file_op->handle : nullptr; }
  RelPath path() const {
    if (path_op) return path_op->path;
    return (open      ? open->handle.path
            : file_op ? file_op->handle.path
                      : std::nullopt)
        .value_or(RelPath());
  }
  std::optional<RelPath> from() const { return path_op ? path_op->from : std::nullopt; }
};

}  // namespace msg
}  // namespace hermitfs
