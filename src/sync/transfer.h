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
  Step step;       // without content
  RelPath origin;  // on the sending side
  // On the receiving side: a file with the very content, or one that is likely to share chunks.
  std::optional<RelPath> twin;
  bool shares_chunks = false;
};

// Contents that the host has in memory already.
using Parcels = std::map<Digest, std::string>;

// Told of more files and bytes as they go.
using Meter = std::function<void(uint64_t files, uint64_t bytes)>;

// Applies `shipments` to `to`, in order, as one pipelined stream: small files are batched and large
// ones cut up. It works the same in either direction, and does not wait for the outcomes.
Status transfer(Side& from, Side& to, const std::vector<Shipment>& shipments,
                const Parcels& parcels, const Meter& meter);

}  // namespace hermitfs::sync
