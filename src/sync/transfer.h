#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sync/side.h"

namespace hermitfs::sync {

// One change for the receiving side, and where its content is to be had.
struct Shipment {
  Step step;       // with all of its content, or none
  RelPath origin;  // on the sending side
  // On the receiving side: a file with the very content, or one that is likely to share chunks.
  std::optional<RelPath> twin;
  bool shares_chunks = false;
  // It is worth asking the receiver first whether it will take the file.
  bool asks_first = false;
  bool may_pause = false;

  // Once it has begun: what is left to send, from last to first, and where in the file that starts.
  std::vector<Span> rest;
  uint64_t offset = 0;
};

// Contents that the host has in memory already.
using InlineContents = std::map<Digest, std::string>;

// Told of more files and bytes as they go.
using Meter = std::function<void(uint64_t files, uint64_t bytes)>;

struct TransferOptions {
  InlineContents inline_contents;
  Meter meter;
  // Asked between the pieces of a shipment that may pause.
  std::function<bool()> should_pause;
};

// Applies `shipments` to `to`, in order, as one pipelined stream: small files are batched and large
// ones cut up. It works the same in either direction, and does not wait for the outcomes. Returns
// how many it sent whole. If it paused, the next one can be given to a later call, to go on.
Result<size_t> transfer(Source& from, Sink& to, std::vector<Shipment>& shipments,
                        const TransferOptions& options);

}  // namespace hermitfs::sync
