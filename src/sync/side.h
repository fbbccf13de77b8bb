#pragma once

// One side of a sync, as the engine sees it. The records here are also what crosses the link.

#include <optional>
#include <string>
#include <vector>

#include "base/blocks.h"
#include "base/future.h"
#include "base/rel_path.h"
#include "sync/chunks.h"
#include "sync/node.h"

namespace hermitfs::sync {

// The size that data is cut and batched to.
inline constexpr size_t kBatchBytes = 128 << 10;
// From this size on, a file's transfer is worth a round trip to prepare, and gives way to commands.
inline constexpr uint64_t kLargeFile = 8 << 20;

// How hard a side looks for changes.
enum class Depth : uint8_t {
  kNone,      // it only reports what it has found already
  kQuiet,     // where its watches point, but for files that are being written
  kBarrier,   // those too, and wherever no watch can be trusted
  kThorough,  // at every path
  kPartial,   // as at a barrier, but it stops entering new folders after some thousands of paths
  kCommand,   // as at a barrier, but it postpones open files that would keep a command waiting
};

// A part of a file, or a symlink's target.
struct Extent {
  RelPath path;
  uint64_t offset = 0;
  uint64_t length = 0;
  bool of_symlink = false;
  HERMITFS_FIELDS(path, offset, length, of_symlink)
};

// Turns `expected` into `wanted`. New content comes in steps, a piece in each, and those of other
// paths may come between them. A first step drops what earlier ones brought for its path.
struct Step {
  RelPath path;
  Node expected;
  Node wanted;
  bool first = true;
  bool last = true;
  std::string data;
  std::optional<Extent> reuse;   // in place of `data`: bytes that this side has already
  std::optional<RelPath> aside;  // in place of all else: the name to move `path` to
  uint64_t hole = 0;             // in place of `data`: this many zeros
  // These three are about the whole change.
  bool appends = false;     // `wanted` begins with `expected`, and the pieces are the rest
  bool moved = false;       // the file that it reuses is this one, under its former name
  uint64_t hole_bytes = 0;  // in all of its steps
  // In a first step: where those are, for a sink that must know ahead.
  std::vector<ByteRange> holes;
  HERMITFS_FIELDS(path, expected, wanted, first, last, data, reuse, aside, hole, appends, moved,
                  hole_bytes, holes)

  // Such a step only drops what earlier ones brought.
  bool cancels() const { return first && !last && wanted.absent(); }
  // The disk space that the change takes.
  uint64_t new_bytes() const { return wanted.size - hole_bytes - (appends ? expected.size : 0); }
};

// Zeros that came as data are not written, if there are enough of them.
inline bool is_worth_a_hole(std::string_view data) {
  return data.size() >= kBatchBytes / 2 && is_all_zeros(data);
}

// The code of a step that met something other than was planned for, and changed nothing.
inline constexpr int kRaced = EAGAIN;
inline Error changed_meanwhile() { return {kRaced, "it kept changing while it was synced"}; }
// The code of a step that changed nothing because a program is writing to its target.
inline constexpr int kInUse = ETXTBSY;

// Errors of the link or of the caller, as against those of one file or disk.
inline bool ends_session(int code) {
  return code == EINTR || code == ECONNRESET || code == ESTALE || code == EPROTO;
}

// What a last step led to.
struct Outcome {
  Node landed;
  int code = 0;
  std::string message;
  bool split_hard_link = false;  // the file that was replaced lives on under other names
  HERMITFS_FIELDS(landed, code, message, split_hard_link)
};

// A path that differs from what was last said of it.
struct Finding {
  RelPath path;
  Node node;
  std::optional<std::string> content;  // sent along, if small, to save a round trip
  // Known only for a file that a change found in use. Its close is then a finding too.
  bool open_for_writing = false;
  HERMITFS_FIELDS(path, node, content, open_for_writing)
};

struct Report {
  std::vector<Outcome> outcomes;  // in the order of their steps
  std::vector<Finding> findings;
  bool more = false;  // the findings were cut short
  // Some of the files that a look at Depth::kCommand left for later.
  std::vector<RelPath> postponed;
  HERMITFS_FIELDS(outcomes, findings, more, postponed)

  bool empty() const { return outcomes.empty() && findings.empty() && !more && postponed.empty(); }
};

// One piece for each Extent: shorter than asked, or empty, if the file has changed.
struct Contents {
  std::vector<std::string> pieces;
  HERMITFS_FIELDS(pieces)
};

// Where a transfer reads.
class Source {
 public:
  virtual ~Source() = default;

  virtual Future<Contents> read(std::vector<Extent> extents) = 0;
  virtual Future<Chunks> chunks(const ChunkQuery& query) = 0;
};

// Where a transfer goes: a side, a new tree or an archive.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual Status apply(std::vector<Step> steps) = 0;
  // Of a file that it has already, for reuse.
  virtual Future<Chunks> chunks(const ChunkQuery&) { return ready_future<Chunks>(Chunks()); }
  // Fails as the change that a first step begins would, if that can be told without its content.
  virtual Future<Done> admit(const Step&) { return ready_future(Status()); }
};

// Calls take effect in the order that they are made, but may return before that.
class Side : public Source, public Sink {
 public:
  using Source::chunks;

  // What is `doubted` is read again, whatever its stamp says.
  virtual Status look(Depth depth, std::vector<RelPath> doubted) = 0;
  // What came of look() and apply(). Nothing once all has been told.
  virtual Result<std::optional<Report>> next_report() = 0;
  // Puts these paths on the disk as they are now; the whole tree if none is named. Later calls do
  // not wait for it.
  virtual Future<Done> flush(std::vector<RelPath> paths) = 0;
};

}  // namespace hermitfs::sync
