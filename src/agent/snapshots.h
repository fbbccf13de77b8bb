#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sync/replica.h"

namespace hermitfs {

// What scans have found, kept until the host has fetched it, whatever commands do meanwhile: the
// updates in their order, and the files' bytes. Those are in memory, or else in nameless files.
class Snapshots {
 public:
  struct Taking {
    uint64_t number = 0;  // see sync::Report for these two
    bool is_late = false;
    std::string folder;  // for the nameless files; empty for none
  };

  // Takes all of the replica's updates.
  void take(sync::Replica& replica, const Taking& taking);
  std::optional<sync::Report> next_report();
  // Drops the bytes that only the snapshots up to that one need.
  void release(uint64_t number);

  // As the Replica's, from the kept bytes where there are any.
  Result<sync::ExtentData> read(sync::Replica& replica, const std::vector<sync::Extent>& extents);
  Result<sync::Chunks> chunks(sync::Replica& replica, const sync::ChunkQuery& query);

 private:
  struct Kept {
    uint64_t snapshot = 0;  // the latest that has it
    uint64_t size = 0;
    std::string bytes;  // unless it is in `file`
    std::shared_ptr<sync::Content> file;
    uint64_t offset = 0;
    bool has_own_file = false;
  };

  Status keep(sync::Replica& replica, const sync::Update& update, const Taking& taking);
  Result<Kept> reserve(const std::string& folder, uint64_t size);
  uint64_t& usage_of(const Kept& kept) { return kept.file ? disk_bytes_ : memory_bytes_; }

  std::deque<sync::Report> reports_;
  std::map<Digest, Kept> kept_;
  uint64_t memory_bytes_ = 0;
  uint64_t disk_bytes_ = 0;
  size_t own_files_ = 0;
  std::weak_ptr<sync::Content> shared_file_;
  uint64_t shared_file_size_ = 0;
};

}  // namespace hermitfs
