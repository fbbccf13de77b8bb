#pragma once

// One side of a sync, as the engine sees it. The records here are also what crosses the link.

#include <optional>
#include <string>
#include <vector>

#include "base/future.h"
#include "base/rel_path.h"
#include "sync/chunks.h"
#include "sync/node.h"

namespace hermitfs::sync {

// The size that data is cut and batched to.
inline constexpr size_t kBatchBytes = 128 << 10;

// How hard a side looks for changes.
enum class Depth : uint8_t {
  kNone,      // it only reports what it has found already
  kQuiet,     // where its watches point, but for files that are being written
  kBarrier,   // those too, and wherever no watch can be trusted
  kThorough,  // at every path
  kPartial,   // as at a barrier, but it stops entering new folders after some thousands of paths
};

// A part of a file, or a symlink's target.
struct Extent {
  RelPath path;
  uint64_t offset = 0;
  uint64_t length = 0;
  bool of_symlink = false;
  HERMITFS_FIELDS(path, offset, length, of_symlink)
};

// Turns `expected` into `wanted`. New content comes in consecutive steps, a piece in each.
struct Step {
  RelPath path;
  Node expected;
  Node wanted;
  bool first = true;
  bool last = true;
  std::string data;
  std::optional<Extent> reuse;   // in place of `data`: bytes that this side has already
  std::optional<RelPath> aside;  // in place of all else: the name to move `path` to
  HERMITFS_FIELDS(path, expected, wanted, first, last, data, reuse, aside)
};

// The code of a step that met something other than was planned for, and changed nothing.
inline constexpr int kRaced = EAGAIN;

// What a last step led to.
struct Outcome {
  Node landed;
  int code = 0;
  std::string message;
  HERMITFS_FIELDS(landed, code, message)
};

// A path that differs from what was last said of it.
struct Finding {
  RelPath path;
  Node node;
  std::optional<std::string> content;  // sent along, if small, to save a round trip
  HERMITFS_FIELDS(path, node, content)
};

struct Report {
  std::vector<Outcome> outcomes;  // in the order of their steps
  std::vector<Finding> findings;
  bool more = false;  // the findings were cut short
  HERMITFS_FIELDS(outcomes, findings, more)
};

// One piece for each Extent: shorter than asked, or empty, if the file has changed.
struct Contents {
  std::vector<std::string> pieces;
  HERMITFS_FIELDS(pieces)
};

// Calls take effect in the order that they are made, but may return before that.
class Side {
 public:
  virtual ~Side() = default;

  // What is `doubted` is read again, whatever its stamp says.
  virtual Status look(Depth depth, std::vector<RelPath> doubted) = 0;
  virtual Status apply(std::vector<Step> steps) = 0;
  // What came of those two. Nothing once all has been told.
  virtual Result<std::optional<Report>> next_report() = 0;

  virtual Future<Contents> read(std::vector<Extent> extents) = 0;
  virtual Future<Chunks> chunks(const RelPath& path, uint64_t length, uint64_t average) = 0;
};

}  // namespace hermitfs::sync
