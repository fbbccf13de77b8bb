#pragma once

// The host's list of what a seed held: a line with the format's version, then batches of entries in
// RelPath's order, each an encoded record after a line with its length, and since format 2 a line
// with the checksum of all that. A rescue leaves out only what is listed, so a manifest that is
// lost or set aside costs space and never work.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/digest.h"
#include "remote/partial_file.h"
#include "tree/pinned_tree.h"
#include "wire/parcel.h"

namespace hermitfs {

struct ManifestEntry {
  RelPath path;
  uint32_t mode = 0;
  uint64_t size = 0;
  Digest data;
  HERMITFS_FIELDS(path, mode, size, data)
};

// Whether `folder` has that content at that path now. A file is read, since its size and time can
// outlast its content in a power cut.
bool has_copy_of(PinnedTree& folder, const ManifestEntry& entry);

class ManifestWriter {
 public:
  static Result<ManifestWriter> create(const std::string& path);

  Status add(const std::vector<Piece>& pieces);
  Status add_entries(std::vector<ManifestEntry> entries);
  Status publish();

 private:
  explicit ManifestWriter(std::unique_ptr<PartialFile> file) : file_(std::move(file)) {}
  Status append(std::string_view bytes);

  std::unique_ptr<PartialFile> file_;
  Hasher checksum_;
  std::optional<Hasher> hasher_;  // of a file that comes in several pieces
  uint64_t hashed_ = 0;           // of that file
};

// Reads as far as it can: a missing, damaged or newer file just ends early. A copy reads on from
// the same place by itself.
class ManifestReader {
 public:
  explicit ManifestReader(const std::string& path);

  // Reads the whole file. False if there is none, or if it is of a later format.
  static bool is_damaged(const std::string& path);

  // Null at the end. It is valid until pop().
  const ManifestEntry* peek();
  void pop() { ++next_; }

 private:
  Status read_batch();

  std::shared_ptr<UniqueFd> fd_;  // null at the end
  uint64_t offset_ = 0;
  std::vector<ManifestEntry> batch_;
  size_t next_ = 0;
};

}  // namespace hermitfs
