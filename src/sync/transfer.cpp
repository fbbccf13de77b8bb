#include "sync/transfer.h"

#include <algorithm>
#include <deque>

namespace hermitfs::sync {
namespace {

constexpr size_t kStepsPerBatch = 256;
constexpr size_t kBatchesInFlight = 32;
constexpr size_t kChunkListsInFlight = 8;
// Reuse is cut up too, so that no single request takes the receiver long.
constexpr uint64_t kLongestReuse = 64 << 20;

class Stream {
 public:
  Stream(Side& from, Side& to, const Parcels& parcels, const Meter& meter)
      : from_(from), to_(to), parcels_(parcels), meter_(meter) {}

  Status run(const std::vector<Shipment>& shipments) {
    auto ahead = shipments.begin();
    for (const Shipment& shipment : shipments) {
      TRY(InterruptScope::check());
      for (; ahead != shipments.end() && chunk_lists_.size() < kChunkListsInFlight; ++ahead)
        if (ahead->shares_chunks) ask_for_chunks(*ahead);
      TRY(ship(shipment));
    }
    TRY(close_batch());
    while (!in_flight_.empty()) TRY(deliver());
    return {};
  }

 private:
  // Steps, some of which wait for their data.
  struct Batch {
    std::vector<Step> steps;
    std::vector<size_t> awaiting;  // one step for each extent that is read
    std::vector<Extent> extents;
    size_t bytes = 0;
    uint64_t reused = 0;
    std::optional<Future<Contents>> contents;
  };
  struct ChunkLists {
    Future<Chunks> basis;
    Future<Chunks> wanted;
  };

  void ask_for_chunks(const Shipment& shipment) {
    const Step& step = shipment.step;
    const uint64_t average = average_chunk_size(std::max(step.expected.size, step.wanted.size));
    chunk_lists_.push_back({to_.chunks(step.path, step.expected.size, average),
                            from_.chunks(shipment.origin, step.wanted.size, average)});
  }

  Result<std::vector<Span>> spans_of(const Shipment& shipment) {
    const uint64_t size = shipment.step.wanted.size;
    if (shipment.twin) return std::vector{Span{.length = size, .basis_offset = 0}};
    if (!shipment.shares_chunks) return std::vector{Span{.length = size}};
    const ChunkLists lists = std::move(chunk_lists_.front());
    chunk_lists_.pop_front();
    const Chunks basis = TRY(lists.basis.take());
    return plan_spans(basis, TRY(lists.wanted.take()), size);
  }

  Status ship(const Shipment& shipment) {
    Step step = shipment.step;
    if (step.wanted.size == 0 || step.wanted.same_content(step.expected)) return add(step);
    if (const auto parcel = parcels_.find(step.wanted.digest);
        parcel != parcels_.end() && !shipment.shares_chunks) {
      step.data = parcel->second;
      return add(step);
    }
    uint64_t offset = 0;
    for (const Span& span : TRY(spans_of(shipment))) {
      for (uint64_t done = 0, length = 0; done < span.length; done += length, offset += length) {
        length = std::min(span.length - done, span.basis_offset ? kLongestReuse : kBatchBytes);
        step.first = offset == 0;
        step.last = offset + length == step.wanted.size;
        step.reuse.reset();
        if (span.basis_offset)
          step.reuse = {shipment.twin.value_or(step.path), *span.basis_offset + done, length};
        else
          await({shipment.origin, offset, length, step.wanted.is_symlink()});
        TRY(add(step));
      }
    }
    return {};
  }

  // For the step that is added next.
  void await(Extent extent) {
    batch_.awaiting.push_back(batch_.steps.size());
    batch_.bytes += extent.length;
    batch_.extents.push_back(std::move(extent));
  }

  Status add(const Step& step) {
    batch_.steps.push_back(step);
    batch_.bytes += step.path.str().size() + step.data.size();
    if (step.reuse) {
      batch_.bytes += step.reuse->path.str().size();
      batch_.reused += step.reuse->length;
    }
    const bool full = batch_.bytes >= kBatchBytes || batch_.reused >= kLongestReuse ||
                      batch_.steps.size() >= kStepsPerBatch;
    return full ? close_batch() : Status();
  }

  Status close_batch() {
    if (batch_.steps.empty()) return {};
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
      Contents contents = TRY(batch.contents->take());
      for (size_t index = 0; index < batch.awaiting.size(); ++index) {
        bytes += contents.pieces[index].size();
        batch.steps[batch.awaiting[index]].data = std::move(contents.pieces[index]);
      }
    }
    const auto files = std::ranges::count_if(
        batch.steps, [](const Step& step) { return step.last && step.wanted.has_content(); });
    TRY(to_.apply(std::move(batch.steps)));
    if (meter_) meter_(files, bytes);
    return {};
  }

  Side& from_;
  Side& to_;
  const Parcels& parcels_;
  const Meter& meter_;
  std::deque<ChunkLists> chunk_lists_;  // for the next shipments that share chunks
  Batch batch_;
  std::deque<Batch> in_flight_;
};

}  // namespace

Status transfer(Side& from, Side& to, const std::vector<Shipment>& shipments,
                const Parcels& parcels, const Meter& meter) {
  return Stream(from, to, parcels, meter).run(shipments);
}

}  // namespace hermitfs::sync
