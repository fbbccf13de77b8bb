#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sync/side.h"

namespace hermitfs::sync {

// One change for the receiving side, and where its content is to be had.
struct TransferItem {
  Delta delta;     // with all of its content, or none
  RelPath origin;  // on the sending side
  // A file with the same content that the receiver has already.
  std::optional<RelPath> local_copy;
  bool shares_chunks = false;  // the receiver's old file is worth comparing, chunk by chunk
  // It is worth asking the receiver first whether it will take the file.
  bool needs_precheck = false;
  bool may_pause = false;

  // Once it has begun: what is left to send, from last to first, and where in the file that starts.
  std::vector<Span> rest;
  uint64_t offset = 0;
};

// File contents that came with updates, by digest.
using InlineContents = std::map<Digest, std::string>;

// Is called with the files and bytes that were sent since its last call.
using OnProgress = std::function<void(uint64_t files, uint64_t bytes)>;

struct TransferOptions {
  InlineContents inline_contents;
  OnProgress progress;
  // Asked between the pieces of an item that may pause.
  std::function<bool()> should_pause;
};

// Applies `items` to `to`, in order, as one pipelined stream: small files are batched and large
// ones cut up. It works the same in either direction, and does not wait for the outcomes. Returns
// how many it sent whole. If it paused, pass the next item to a later call to resume it.
Result<size_t> transfer(Source& from, Sink& to, std::vector<TransferItem>& items,
                        const TransferOptions& options);

// For changes that no plan has made. It also starts their flush, and waits for their outcomes.
// Whatever else `to` reports meanwhile goes to `on_updates`.
Status transfer_and_flush(Source& from, Side& to, std::vector<TransferItem>& items,
                          const TransferOptions& options, std::vector<Outcome>& outcomes,
                          const std::function<Status(Report)>& on_updates);

inline Error unasked_outcome() {
  return {EPROTO, "the agent reports a change that nobody asked for"};
}

// Without these bits, the host could neither sync nor undo the path again.
inline uint16_t owner_read_bits(const Node& node) {
  return node.is_folder() ? S_IRUSR | S_IXUSR : node.is_file() ? S_IRUSR : 0;
}

}  // namespace hermitfs::sync
