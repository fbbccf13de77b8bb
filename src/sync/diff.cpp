#include "sync/diff.h"

#include <span>

#include "base/text.h"
#include "sync/content.h"
#include "sync/transfer.h"
#include "tree/tree_walk.h"

namespace hermitfs::sync {
namespace {

// Small files are read as they are met, and sent once this many bytes have gathered.
constexpr size_t kMaxGatheredBytes = 8 * kBatchBytes;

constexpr size_t kPathsPerInterruptCheck = 64;  // a check can cost a system call

// As a Source it serves the one large file that is being sent. That stays open, so that all of its
// pieces are of one file even if the name is given to another.
class DiffSender final : public Source {
 public:
  DiffSender(PinnedTree& tree, const Manifest& base, Sink& sink)
      : tree_(tree), walk_(tree), base_(base), sink_(sink) {}

  Status run(const PathFilter& filter) {
    const PinnedTree::Burst burst(tree_);
    TRY(walk_.enter({}));
    for (size_t seen = 0; const std::optional<TreeWalk::Item> item = TRY(walk_.next()); ++seen) {
      if (seen % kPathsPerInterruptCheck == 0) TRY(InterruptScope::check());
      if (!filter || filter(item->path, item->attr)) TRY(visit(item->path, item->attr));
    }
    TRY(send_deletions_before(nullptr));
    TRY(flush());
    return tree_.check_root();
  }

  Future<ExtentData> read(std::vector<Extent> extents) override {
    ExtentData contents;
    for (const Extent& extent : extents) {
      Result<std::string> piece = read_whole(extent.offset, extent.length);
      if (read_error_ = piece.code(); !piece) return ready_future<ExtentData>(piece.error());
      contents.push_back(std::move(*piece));
    }
    return ready_future<ExtentData>(std::move(contents));
  }

  Future<Chunks> chunks(const ChunkQuery& query) override {
    return ready_future(chunk_file(file_, query));
  }

 private:
  Status visit(const RelPath& path, const Attr& attr) {
    if (!attr.is_file() && !attr.is_folder() && !attr.is_symlink()) return {};
    Delta delta{.path = path};
    const Status read = attr.problem != 0 ? os_error("stat", attr.problem) : describe(attr, delta);
    if (has_vanished(read.code())) return {};
    TRY(send_deletions_before(&path));
    const ManifestEntry* listed = nullptr;
    if (!base_.empty() && base_.front().path == path) listed = &take_listed();
    if (!read) return send_unreadable(path, read.code());
    if (listed != nullptr && is_as_listed(delta, *listed)) return {};
    if (delta.data.size() == delta.wanted.size) return gather(std::move(delta));

    TRY(flush());
    TRY(gather(std::move(delta)));
    const Status sent = flush();
    return read_error_ != 0 ? send_unreadable(path, std::exchange(read_error_, 0)) : sent;
  }

  // Fills in the delta's node, and its content unless that takes several pieces.
  Status describe(const Attr& attr, Delta& delta) {
    Node& node = delta.wanted;
    node = {.mode = static_cast<uint16_t>(attr.mode & (ACCESSPERMS | S_ISVTX)),
            .size = attr.target.size(),
            .mtime_ns = attr.mtime_ns};
    node.kind = attr.is_file() ? Kind::kFile : attr.is_folder() ? Kind::kFolder : Kind::kSymlink;
    delta.data = attr.target;
    if (!node.is_file()) return node.is_folder() ? walk_.enter(delta.path) : Status();

    // The size is taken anew, since the name may lead to another file by now.
    file_ = Content(TRY(open_regular(tree_, delta.path, &node.size)));
    if (node.size <= kBatchBytes) delta.data = TRY(read_whole(0, node.size));
    return {};
  }

  Result<std::string> read_whole(uint64_t offset, uint64_t length) const {
    std::string data = TRY(file_.read(offset, length));
    if (data.size() < length) return changed_meanwhile();
    return data;
  }

  bool is_as_listed(const Delta& delta, const ManifestEntry& listed) const {
    const ManifestEntry now = ManifestEntry::of(delta.path, delta.wanted);
    if (now.mode != listed.mode || now.size != listed.size) return false;
    const Result<Digest> digest =
        delta.data.size() == now.size ? Digest::of(delta.data) : digest_file(file_.fd(), now.size);
    return digest && *digest == listed.digest;
  }

  const ManifestEntry& take_listed() { return std::exchange(base_, base_.subspan(1)).front(); }

  // Sends the manifest's entries that the walk has passed as deleted; for null, all that are left.
  Status send_deletions_before(const RelPath* path) {
    while (!base_.empty() && (path == nullptr || base_.front().path < *path)) {
      const RelPath& gone = take_listed().path;
      if (reported_ && reported_->contains(gone)) continue;
      reported_ = gone;
      TRY(gather({.path = gone}));
    }
    return {};
  }

  Status send_unreadable(const RelPath& path, int code) {
    reported_ = path;
    return gather(
        {.path = path, .wanted = {.kind = Kind::kUnreadable, .error = static_cast<uint8_t>(code)}});
  }

  Status gather(Delta delta) {
    gathered_bytes_ += sizeof(TransferItem) + delta.path.str().size() + delta.data.size();
    gathered_.push_back({.delta = std::move(delta)});
    return gathered_bytes_ < kMaxGatheredBytes ? Status() : flush();
  }

  Status flush() {
    gathered_bytes_ = 0;
    std::vector<TransferItem> items = std::exchange(gathered_, {});
    TRY(transfer(*this, sink_, items, {}));
    return {};
  }

  PinnedTree& tree_;
  TreeWalk walk_;
  std::span<const ManifestEntry> base_;  // the entries that the walk has yet to pass
  Sink& sink_;
  Content file_;                     // the latest file of the walk
  int read_error_ = 0;               // of its latest piece
  std::optional<RelPath> reported_;  // the latest path sent as deleted or unreadable
  std::vector<TransferItem> gathered_;
  size_t gathered_bytes_ = 0;
};

}  // namespace

Status send_diff(PinnedTree& tree, const Manifest& base, Sink& sink, const PathFilter& filter) {
  return DiffSender(tree, base, sink).run(filter);
}

Error describe_unreadable(const Delta& delta) {
  const std::string what = "cannot read " + printable(delta.path.str());
  if (delta.wanted.error == kRaced) return {kRaced, what + ": it changed while it was being read"};
  return os_error(what, delta.wanted.error != 0 ? delta.wanted.error : EIO);
}

}  // namespace hermitfs::sync
