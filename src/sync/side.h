#pragma once

// One side of a sync, as the Engine sees it. These records are also what crosses the link.

#include <optional>
#include <string>
#include <vector>

#include "base/blocks.h"
#include "base/future.h"
#include "base/rel_path.h"
#include "sync/chunks.h"
#include "sync/node.h"

namespace hermitfs::sync {

// Large files are cut into pieces of this size, and small ones are batched up to it.
inline constexpr size_t kBatchBytes = 128 << 10;
// From this size on, a transfer is worth a round trip to prepare, and pauses for commands.
inline constexpr uint64_t kLargeFile = 8 << 20;
// A snapshot keeps the changed files up to this size in memory, and larger ones on the disk.
inline constexpr uint64_t kMaxStashedFile = 1 << 20;

// Which paths a scan covers.
enum class ScanMode : uint8_t {
  kNone,        // none: the side only reports what it has found already
  kBackground,  // those that its watches named, except files that are being written
  kBarrier,     // all that its watches named, and all that no watch covers
  kFull,        // every path
  kPartial,     // as kBarrier, but it enters no more new folders after a few hundred paths
  kCommand,     // as kBarrier, but it postpones open files that would keep a command waiting
};

// A part of a file, or a symlink's target.
struct Extent {
  RelPath path;
  uint64_t offset = 0;
  uint64_t length = 0;
  bool of_symlink = false;
  Digest digest;  // of the whole content that is meant
  HERMITFS_FIELDS(path, offset, length, of_symlink, digest)
};

// An instruction that turns `expected` at `path` into `wanted`. New content takes one or more
// deltas, from a `first` to a `last`, and other paths' deltas may come between them. A first delta
// discards an unfinished change of the same path.
struct Delta {
  RelPath path;
  Node expected;
  Node wanted;
  bool first = true;
  bool last = true;
  std::string data;
  std::optional<Extent> reuse;   // in place of `data`: bytes that this side has already
  std::optional<RelPath> aside;  // in place of all else: the name to rename `path` to
  uint64_t hole = 0;             // in place of `data`: this many zeros
  // The next three describe the whole change.
  bool appends = false;     // `wanted` begins with `expected`, and the pieces are the rest
  bool moved = false;       // `reuse` names this same file, under its former name
  uint64_t hole_bytes = 0;  // the sum of its holes
  // In a first delta: where the holes are, for a sink that must know in advance.
  std::vector<ByteRange> holes;
  bool starts_writeback = false;  // the content is to start on its way to the disk at once
  HERMITFS_FIELDS(path, expected, wanted, first, last, data, reuse, aside, hole, appends, moved,
                  hole_bytes, holes, starts_writeback)

  // Whether this delta only discards an unfinished change.
  bool cancels() const { return first && !last && wanted.absent(); }
  // The disk space that the change takes.
  uint64_t new_bytes() const { return wanted.size - hole_bytes - (appends ? expected.size : 0); }
};

// The error code of a change that was not made because the tree no longer matches the plan.
inline constexpr int kRaced = EAGAIN;
inline Error changed_meanwhile() { return {kRaced, "it kept changing while it was synced"}; }
// The error code of a change that was not made because a program is writing to its target.
inline constexpr int kInUse = ETXTBSY;
// The error code of a change that the rules keep from the host.
inline constexpr int kRefused = EXDEV;

// Whether `code` is an error of the link or an interruption, rather than of one file or disk.
inline bool ends_session(int code) {
  return code == EINTR || code == ECONNRESET || code == ESTALE || code == EPROTO;
}

// How a change ended. There is one for each last delta.
struct Outcome {
  Node result;  // what the path holds after a success
  int code = 0;
  std::string message;
  bool split_hard_link = false;  // the file that was replaced lives on under other names
  HERMITFS_FIELDS(result, code, message, split_hard_link)
};

// A path whose node differs from the one that was last reported.
struct Update {
  RelPath path;
  Node node;
  std::optional<std::string> content;  // sent along, if small, to save a round trip
  // Tracked only for a file that a change found in use. Closing it is then reported too.
  bool open_for_writing = false;
  HERMITFS_FIELDS(path, node, content, open_for_writing)
};

struct Report {
  std::vector<Outcome> outcomes;  // in the order of their deltas
  std::vector<Update> updates;
  bool more = false;  // more updates follow in a later report
  // A few of the files that a scan in ScanMode::kCommand left for later.
  std::vector<RelPath> postponed;
  // The number of the snapshot that this report completes, if any. See Peer::snapshot().
  uint64_t snapshot = 0;
  bool is_late = false;    // a command has started without waiting for that snapshot
  uint64_t unwatched = 0;  // in a report of updates: see Index::unwatched()
  HERMITFS_FIELDS(outcomes, updates, more, postponed, snapshot, is_late, unwatched)

  bool empty() const {
    return outcomes.empty() && updates.empty() && !more && postponed.empty() && snapshot == 0;
  }
};

// One piece for each Extent: shorter than asked, or empty, if the file has changed.
using ExtentData = std::vector<std::string>;

// Where a transfer reads.
class Source {
 public:
  virtual ~Source() = default;

  virtual Future<ExtentData> read(std::vector<Extent> extents) = 0;
  virtual Future<Chunks> chunks(const ChunkQuery& query) = 0;
};

// Where a transfer goes: a side, a new tree or an archive.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual Status apply(std::vector<Delta> deltas) = 0;
  // Of a file that the sink has already, so that its chunks can be reused.
  virtual Future<Chunks> chunks(const ChunkQuery&) { return ready_future<Chunks>(Chunks()); }
  // Fails if the change that a first delta begins is sure to fail, whatever its content.
  virtual Future<Done> precheck(const Delta&) { return ready_future(Status()); }
};

// Calls take effect in the order that they are made, but may return before that.
class Side : public Source, public Sink {
 public:
  using Source::chunks;

  // The files in `rehash` are read again, even if their stamps are unchanged.
  virtual Status scan(ScanMode scan_mode, std::vector<RelPath> rehash) = 0;
  // The results of scan() and apply(). Empty once all have been returned.
  virtual Result<std::optional<Report>> next_report() = 0;
  // Runs flush_paths() in the background. Later calls do not wait for it.
  virtual Future<Done> flush(std::vector<RelPath> paths) = 0;
};

}  // namespace hermitfs::sync
