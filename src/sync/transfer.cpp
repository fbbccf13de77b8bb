#include "sync/transfer.h"

#include <algorithm>
#include <deque>

namespace hermitfs::sync {
namespace {

constexpr size_t kStepsPerBatch = 256;
constexpr size_t kBatchesInFlight = 32;
constexpr size_t kSurveysInFlight = 8;
// Reuse is cut up too, so that no single request takes the receiver long.
constexpr uint64_t kLongestReuse = 64 << 20;

bool has_new_content(const Step& step) {
  return step.wanted.size > step.data.size() && !step.wanted.same_content(step.expected);
}

// Whether the sender is asked how the file is made up before any of it is sent.
bool needs_survey(const Shipment& shipment) {
  return shipment.rest.empty() && has_new_content(shipment.step) &&
         (shipment.shares_chunks || shipment.step.wanted.size >= kLargeFile);
}

void note_holes(const std::vector<Span>& spans, uint64_t offset, Step& step) {
  step.holes.clear();
  step.hole_bytes = 0;
  for (const Span& span : spans) {
    if (span.is_hole) step.holes.push_back({offset, span.length});
    step.hole_bytes += span.is_hole ? span.length : 0;
    offset += span.length;
  }
}

class Stream {
 public:
  Stream(Source& from, Sink& to, const TransferOptions& options)
      : from_(from), to_(to), options_(options) {}

  Result<size_t> run(std::vector<Shipment>& shipments) {
    size_t sent = 0;
    for (auto ahead = shipments.begin(); sent < shipments.size(); ++sent) {
      TRY(InterruptScope::check());
      if (pauses(shipments[sent])) break;
      for (; ahead != shipments.end() && surveys_.size() < kSurveysInFlight; ++ahead)
        if (needs_survey(*ahead))
          surveys_.push_back(start_survey(*ahead, ahead->step.wanted.size < kLargeFile));
      if (!TRY(ship(shipments[sent]))) break;
    }
    TRY(drain());
    return sent;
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
  struct Survey {
    std::optional<Future<Chunks>> basis;  // the receiver's old file, if chunks are compared
    Future<Chunks> wanted;
  };

  bool pauses(const Shipment& shipment) const {
    return shipment.may_pause && options_.should_pause && options_.should_pause();
  }

  // Without `compares`, it only finds the holes, and whether the file has just grown. That is far
  // quicker, and so comes first for a large file.
  Survey start_survey(const Shipment& shipment, bool compares) {
    const Step& step = shipment.step;
    ChunkQuery query{.path = shipment.origin, .length = step.wanted.size};
    const bool is_first = !compares || step.wanted.size < kLargeFile;
    if (is_first && may_have_grown(shipment)) query.prefix = step.expected;
    if (!compares) return {.wanted = from_.chunks(query)};
    query.average = average_chunk_size(std::max(step.expected.size, step.wanted.size));
    return {to_.chunks({step.path, step.expected.size, query.average}), from_.chunks(query)};
  }

  static bool may_have_grown(const Shipment& shipment) {
    return shipment.shares_chunks && shipment.step.expected.size < shipment.step.wanted.size;
  }

  static Result<std::vector<Span>> finish_survey(const Survey& survey, Shipment& shipment) {
    Step& step = shipment.step;
    const Chunks wanted = TRY(survey.wanted.take());
    step.appends = wanted.has_prefix && may_have_grown(shipment);
    shipment.offset = step.appends ? step.expected.size : 0;
    const Chunks basis = survey.basis && !step.appends ? TRY(survey.basis->take()) : Chunks();
    std::vector<Span> spans = plan_spans(basis, wanted, step.wanted.size - shipment.offset);
    note_holes(spans, shipment.offset, step);
    return spans;
  }

  // No spans if the receiver will not take the file.
  Result<std::vector<Span>> spans_of(Shipment& shipment) {
    const uint64_t size = shipment.step.wanted.size;
    std::vector<Span> spans{{.length = size}};
    if (needs_survey(shipment)) {
      const Survey survey = std::move(surveys_.front());
      surveys_.pop_front();
      spans = TRY(finish_survey(survey, shipment));
      if (shipment.asks_first && !TRY(is_admitted(shipment.step))) return std::vector<Span>();
      if (!survey.basis && shipment.shares_chunks && !shipment.step.appends)
        spans = TRY(finish_survey(start_survey(shipment, true), shipment));
    }
    uint64_t offset = 0;
    for (Span& span : spans) {
      if (shipment.twin && !span.is_hole) span.basis_offset = offset;
      offset += span.length;
    }
    return spans;
  }

  Result<bool> is_admitted(const Step& first) {
    const Status admitted = to_.admit(first).take();
    if (ends_session(admitted.code())) return admitted.error();
    return static_cast<bool>(admitted);
  }

  // Returns false if it paused.
  Result<bool> ship(Shipment& shipment) {
    Step& step = shipment.step;
    if (const auto inlined = options_.inline_contents.find(step.wanted.digest);
        inlined != options_.inline_contents.end() && has_new_content(step) && !step.moved &&
        !needs_survey(shipment)) {
      step.data = inlined->second;
    } else if (shipment.rest.empty() && has_new_content(step)) {
      shipment.rest = TRY(spans_of(shipment));
      std::ranges::reverse(shipment.rest);
    }
    // A file that was refused goes without its content, and so gets the refusal as its outcome.
    if (shipment.rest.empty()) TRY(add(std::move(step)));
    while (!shipment.rest.empty()) {
      if (pauses(shipment)) return false;
      TRY(add(next_piece(shipment)));
    }
    return true;
  }

  Step next_piece(Shipment& shipment) {
    Step piece = shipment.step;
    Span& span = shipment.rest.back();
    uint64_t length = span.length;
    if (span.is_hole) {
      piece.hole = length;
    } else if (span.basis_offset) {
      length = std::min(length, kLongestReuse);
      piece.reuse = {shipment.twin.value_or(piece.path), *span.basis_offset, length};
      *span.basis_offset += length;
    } else {
      length = std::min<uint64_t>(length, kBatchBytes);
      await({shipment.origin, shipment.offset, length, piece.wanted.is_symlink()});
    }
    shipment.offset += length;
    span.length -= length;
    if (span.length == 0) shipment.rest.pop_back();
    shipment.step.first = false;
    shipment.step.holes.clear();
    piece.last = shipment.rest.empty();
    return piece;
  }

  // For the step that is added next.
  void await(Extent extent) {
    batch_.awaiting.push_back(batch_.steps.size());
    batch_.bytes += extent.length;
    batch_.extents.push_back(std::move(extent));
  }

  Status add(Step next) {
    const Step& step = batch_.steps.emplace_back(std::move(next));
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

  Status drain() {
    TRY(close_batch());
    while (!in_flight_.empty()) TRY(deliver());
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
    if (options_.meter) options_.meter(files, bytes);
    return {};
  }

  Source& from_;
  Sink& to_;
  const TransferOptions& options_;
  std::deque<Survey> surveys_;  // for the next shipments that need one
  Batch batch_;
  std::deque<Batch> in_flight_;
};

}  // namespace

Result<size_t> transfer(Source& from, Sink& to, std::vector<Shipment>& shipments,
                        const TransferOptions& options) {
  return Stream(from, to, options).run(shipments);
}

}  // namespace hermitfs::sync
