#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sync/replica.h"

namespace hermitfs {

// What scans have found, kept until the host has fetched it, whatever commands do meanwhile: the
// updates in their order, and the bytes of the smaller files.
class Snapshots {
 public:
  // Takes all of the replica's updates. See sync::Report for the other two.
  void take(sync::Replica& replica, uint64_t number, bool is_late);
  std::optional<sync::Report> next_report();
  // As Replica::read(), from the kept bytes where there are any.
  Result<sync::ExtentData> read(sync::Replica& replica, const std::vector<sync::Extent>& extents);

 private:
  void stash(sync::Replica& replica, const sync::Update& update);

  std::deque<sync::Report> reports_;
  std::map<Digest, std::string> stash_;
  std::deque<std::pair<Digest, uint64_t>> stashed_;  // with their sizes, the oldest first
  uint64_t stashed_bytes_ = 0;
};

}  // namespace hermitfs
