#include "sync/transfer.h"

#include <algorithm>
#include <deque>

#include "sync/flush.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kDeltasPerBatch = 256;
constexpr size_t kBatchesInFlight = 32;
constexpr size_t kSignaturesInFlight = 8;
// Reuse is cut up too, so that no single request takes the receiver long.
constexpr uint64_t kLongestReuse = 64 << 20;

bool has_new_content(const Delta& delta) {
  return delta.wanted.size > delta.data.size() && !delta.wanted.same_content(delta.expected);
}

// Whether the sender is asked for the file's holes or chunks before any of it is sent.
bool needs_signatures(const TransferItem& item) {
  return item.rest.empty() && has_new_content(item.delta) &&
         (item.shares_chunks || item.delta.wanted.size >= kLargeFile);
}

void note_holes(const std::vector<Span>& spans, uint64_t offset, Delta& delta) {
  delta.holes.clear();
  delta.hole_bytes = 0;
  for (const Span& span : spans) {
    if (span.is_hole) delta.holes.push_back({offset, span.length});
    delta.hole_bytes += span.is_hole ? span.length : 0;
    offset += span.length;
  }
}

class TransferStream {
 public:
  TransferStream(Source& from, Sink& to, const TransferOptions& options)
      : from_(from), to_(to), options_(options) {}

  Result<size_t> run(std::vector<TransferItem>& items) {
    size_t sent = 0;
    for (auto ahead = items.begin(); sent < items.size(); ++sent) {
      TRY(InterruptScope::check());
      if (pauses(items[sent])) break;
      for (; ahead != items.end() && signatures_.size() < kSignaturesInFlight; ++ahead)
        if (needs_signatures(*ahead))
          signatures_.push_back(request_signatures(*ahead, ahead->delta.wanted.size < kLargeFile));
      if (!TRY(send_item(items[sent]))) break;
    }
    TRY(close_batch());
    while (!in_flight_.empty()) TRY(deliver());
    return sent;
  }

 private:
  // Deltas, some of which wait for their data.
  struct Batch {
    std::vector<Delta> deltas;
    std::vector<size_t> awaiting;  // one delta for each extent that is read
    std::vector<Extent> extents;
    size_t bytes = 0;
    uint64_t reused = 0;
    std::optional<Future<ExtentData>> contents;
  };
  struct Signatures {
    std::optional<Future<Chunks>> basis;  // the receiver's old file, if chunks are compared
    Future<Chunks> wanted;
  };

  bool pauses(const TransferItem& item) const {
    return item.may_pause && options_.should_pause && options_.should_pause();
  }

  // Without `compares`, it only finds the holes, and whether the file has just grown. That is far
  // quicker, and so comes first for a large file.
  Signatures request_signatures(const TransferItem& item, bool compares) {
    const Delta& delta = item.delta;
    ChunkQuery query{
        .path = item.origin, .length = delta.wanted.size, .digest = delta.wanted.digest};
    const bool is_first = !compares || delta.wanted.size < kLargeFile;
    if (is_first && may_have_grown(item)) query.prefix = delta.expected;
    if (!compares) return {.wanted = from_.chunks(query)};
    query.average = average_chunk_size(std::max(delta.expected.size, delta.wanted.size));
    return {to_.chunks({delta.path, delta.expected.size, query.average}), from_.chunks(query)};
  }

  static bool may_have_grown(const TransferItem& item) {
    return item.shares_chunks && item.delta.expected.size < item.delta.wanted.size;
  }

  static Result<std::vector<Span>> compare_signatures(const Signatures& signatures,
                                                      TransferItem& item) {
    Delta& delta = item.delta;
    const Chunks wanted = TRY(signatures.wanted.take());
    delta.appends = wanted.has_prefix && may_have_grown(item);
    item.offset = delta.appends ? delta.expected.size : 0;
    const Chunks basis =
        signatures.basis && !delta.appends ? TRY(signatures.basis->take()) : Chunks();
    std::vector<Span> spans = plan_spans(basis, wanted, delta.wanted.size - item.offset);
    note_holes(spans, item.offset, delta);
    return spans;
  }

  // No spans if the receiver will not take the file.
  Result<std::vector<Span>> spans_of(TransferItem& item) {
    const uint64_t size = item.delta.wanted.size;
    std::vector<Span> spans{{.length = size}};
    if (needs_signatures(item)) {
      const Signatures signatures = std::move(signatures_.front());
      signatures_.pop_front();
      spans = TRY(compare_signatures(signatures, item));
      if (item.needs_precheck && !TRY(passes_precheck(item.delta))) return std::vector<Span>();
      if (!signatures.basis && item.shares_chunks && !item.delta.appends)
        spans = TRY(compare_signatures(request_signatures(item, true), item));
    }
    uint64_t offset = 0;
    for (Span& span : spans) {
      if (item.local_copy && !span.is_hole) span.basis_offset = offset;
      offset += span.length;
    }
    return spans;
  }

  Result<bool> passes_precheck(const Delta& first) {
    const Status checked = to_.precheck(first).take();
    if (ends_session(checked.code())) return checked.error();
    return static_cast<bool>(checked);
  }

  // Returns false if it paused.
  Result<bool> send_item(TransferItem& item) {
    Delta& delta = item.delta;
    if (const auto inlined = options_.inline_contents.find(delta.wanted.digest);
        inlined != options_.inline_contents.end() && has_new_content(delta) && !delta.moved &&
        !needs_signatures(item)) {
      delta.data = inlined->second;
    } else if (item.rest.empty() && has_new_content(delta)) {
      item.rest = TRY(spans_of(item));
      std::ranges::reverse(item.rest);
    }
    // A file that was refused goes without its content, and so gets the refusal as its outcome.
    if (item.rest.empty()) TRY(add(std::move(delta)));
    while (!item.rest.empty()) {
      if (pauses(item)) return false;
      TRY(add(next_piece(item)));
    }
    return true;
  }

  Delta next_piece(TransferItem& item) {
    Delta piece = item.delta;
    Span& span = item.rest.back();
    uint64_t length = span.length;
    if (span.is_hole) {
      piece.hole = length;
    } else if (span.basis_offset) {
      length = std::min(length, kLongestReuse);
      piece.reuse = {item.local_copy.value_or(piece.path), *span.basis_offset, length};
      *span.basis_offset += length;
    } else {
      length = std::min<uint64_t>(length, kBatchBytes);
      await({item.origin, item.offset, length, piece.wanted.is_symlink(), piece.wanted.digest});
    }
    item.offset += length;
    span.length -= length;
    if (span.length == 0) item.rest.pop_back();
    item.delta.first = false;
    item.delta.holes.clear();
    piece.last = item.rest.empty();
    return piece;
  }

  // For the delta that is added next.
  void await(Extent extent) {
    batch_.awaiting.push_back(batch_.deltas.size());
    batch_.bytes += extent.length;
    batch_.extents.push_back(std::move(extent));
  }

  Status add(Delta next) {
    const Delta& delta = batch_.deltas.emplace_back(std::move(next));
    batch_.bytes += delta.path.str().size() + delta.data.size();
    if (delta.reuse) {
      batch_.bytes += delta.reuse->path.str().size();
      batch_.reused += delta.reuse->length;
    }
    const bool full = batch_.bytes >= kBatchBytes || batch_.reused >= kLongestReuse ||
                      batch_.deltas.size() >= kDeltasPerBatch;
    return full ? close_batch() : Status();
  }

  Status close_batch() {
    if (batch_.deltas.empty()) return {};
    if (!batch_.extents.empty()) batch_.contents = from_.read(std::move(batch_.extents));
    in_flight_.push_back(std::exchange(batch_, {}));
    const auto is_ready = [](const Batch& batch) {
      return !batch.contents || batch.contents->ready();
    };
    while (!in_flight_.empty() &&
           (in_flight_.size() >= kBatchesInFlight || is_ready(in_flight_.front())))
      TRY(deliver());
    return {};
  }

  Status deliver() {
    Batch batch = std::move(in_flight_.front());
    in_flight_.pop_front();
    uint64_t bytes = batch.reused;
    if (batch.contents) {
      ExtentData contents = TRY(batch.contents->take());
      for (size_t index = 0; index < batch.awaiting.size(); ++index)
        batch.deltas[batch.awaiting[index]].data = std::move(contents[index]);
    }
    for (const Delta& delta : batch.deltas) bytes += delta.data.size();
    const auto files = std::ranges::count_if(
        batch.deltas, [](const Delta& delta) { return delta.last && delta.wanted.has_content(); });
    TRY(to_.apply(std::move(batch.deltas)));
    if (options_.progress) options_.progress(files, bytes);
    return {};
  }

  Source& from_;
  Sink& to_;
  const TransferOptions& options_;
  std::deque<Signatures> signatures_;  // for the next items that need one
  Batch batch_;
  std::deque<Batch> in_flight_;
};

}  // namespace

Result<size_t> transfer(Source& from, Sink& to, std::vector<TransferItem>& items,
                        const TransferOptions& options) {
  return TransferStream(from, to, options).run(items);
}

Status transfer_and_flush(Source& from, Side& to, std::vector<TransferItem>& items,
                          const TransferOptions& options, std::vector<Outcome>& outcomes,
                          const std::function<Status(Report)>& on_updates) {
  std::vector<RelPath> paths;
  for (const TransferItem& item : items)
    if (paths.size() <= kMaxPathsToFlush) paths.push_back(item.delta.path);
  TRY(transfer(from, to, items, options));
  to.flush(std::move(paths));
  while (std::optional<Report> report = TRY(to.next_report())) {
    std::ranges::move(std::exchange(report->outcomes, {}), std::back_inserter(outcomes));
    if (outcomes.size() > items.size()) return unasked_outcome();
    TRY(on_updates(std::move(*report)));
  }
  return {};
}

}  // namespace hermitfs::sync
