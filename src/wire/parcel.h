#pragma once

// A whole tree as a stream: up for the seed, down for the rescue archive.

#include <cstdint>
#include <string>
#include <vector>

#include "base/blocks.h"
#include "base/digest.h"
#include "base/rel_path.h"
#include "wire/protocol.h"

namespace hermitfs {

// A hole starts and ends at a multiple of this, since tar stores a sparse file in whole blocks.
inline constexpr uint64_t kHoleAlignment = 4096;

// A folder, a symlink, or a stretch of a file. A stream is in RelPath's order, so a folder comes
// before what it holds, and a file's pieces follow one another.
struct Piece {
  RelPath path;
  uint32_t mode = 0;  // type and permissions
  int64_t mtime_ns = 0;
  uint64_t size = 0;  // of all the data of this path
  uint64_t offset = 0;
  std::string data;        // content, or a symlink's target
  int problem = 0;         // errno: the path, or the rest of it, could not be read
  bool unchanged = false;  // the receiver has it already, so no data comes
  // In a file's first piece: the stretches of zeros that its pieces skip, in order. The first and
  // the last byte of a file are always sent.
  std::vector<ByteRange> holes;
  HERMITFS_FIELDS(path, mode, mtime_ns, size, offset, data, problem, unchanged, holes)

  bool is_last() const { return unchanged || problem != 0 || offset + data.size() == size; }
};

// One seeded path, as the agent needs it to tell whether it is still the same.
struct Fingerprint {
  Digest identity;
  Digest data;
  HERMITFS_FIELDS(identity, data)

  static Digest identity_of(const RelPath& path, uint32_t mode, uint64_t size) {
    return Digest::of(std::to_string(mode) + ' ' + std::to_string(size) + ' ' + path.str());
  }
};

namespace msg {

struct SeedAnswer {
  bool yes = false;  // no if the sandbox has a workspace already
  HERMITFS_FIELDS(yes)
};

// Reclaims what killed seeds left, and makes the folders that the pieces go to. A seed lives and
// dies with its connection.
struct BeginSeed {
  static constexpr Method kMethod = kSeedMethods + 1;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = SeedAnswer;

  bool in_place = false;
  uint32_t root_mode = 0;
  std::string agent_folder;  // empty for none
  HERMITFS_FIELDS(in_place, root_mode, agent_folder)
};

struct SeedPieces {
  static constexpr Method kMethod = kSeedMethods + 2;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = Done;

  bool for_agent_folder = false;
  std::vector<Piece> pieces;
  HERMITFS_FIELDS(for_agent_folder, pieces)
};

// It fails if any request of this seed did, so it need not wait for their replies.
struct PublishSeed {
  static constexpr Method kMethod = kSeedMethods + 3;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = SeedAnswer;
};

struct AbandonSeed {
  static constexpr Method kMethod = kSeedMethods + 4;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = Done;
};

// Starts a rescue, and ends any earlier one.
struct BeginRescue {
  static constexpr Method kMethod = kRescueMethods + 1;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = Done;

  uint64_t rescue = 0;  // names it in the requests below
  HERMITFS_FIELDS(rescue)
};

// All of these come before the first NextRescued.
struct SeededPaths {
  static constexpr Method kMethod = kRescueMethods + 2;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = Done;

  uint64_t rescue = 0;
  std::vector<Fingerprint> paths;
  HERMITFS_FIELDS(rescue, paths)
};

struct Rescued {
  std::vector<Piece> pieces;  // none once all have been sent
  HERMITFS_FIELDS(pieces)
};

struct NextRescued {
  static constexpr Method kMethod = kRescueMethods + 3;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = Rescued;

  uint64_t rescue = 0;
  HERMITFS_FIELDS(rescue)
};

}  // namespace msg
}  // namespace hermitfs
