#pragma once

// The deltas of sync::send_diff() as messages: up for the seed, down for the rescue archive.

#include <cstdint>
#include <string>
#include <vector>

#include "sync/manifest.h"
#include "wire/sync_messages.h"

namespace hermitfs::msg {

// Removes what killed seeds left, and makes the stages. A seed ends with its connection.
// Here and for PublishSeed, the reply is false if the sandbox has a workspace already.
struct BeginSeed : ConnectionRequest<kSeedMethods + 1, bool> {
  bool in_place = false;
  uint32_t root_mode = 0;
  std::string agent_folder;  // empty for none
  HERMITFS_FIELDS(in_place, root_mode, agent_folder)
};

struct SeedDeltas : ConnectionRequest<kSeedMethods + 2> {
  bool for_agent_folder = false;
  std::vector<sync::Delta> deltas;
  HERMITFS_FIELDS(for_agent_folder, deltas)
};

// It fails if any request of this seed did, so it need not wait for their replies.
struct PublishSeed : ConnectionRequest<kSeedMethods + 3, bool> {};

struct AbandonSeed : ConnectionRequest<kSeedMethods + 4> {};

// Starts a rescue, and ends any earlier one.
struct BeginRescue : ConnectionRequest<kRescueMethods + 1> {
  uint64_t rescue = 0;  // names it in the requests below
  bool without_repository = false;
  HERMITFS_FIELDS(rescue, without_repository)
};

// All of these come before the first ReadRescue.
struct ExtendManifest : ConnectionRequest<kRescueMethods + 2> {
  uint64_t rescue = 0;
  sync::Manifest entries;
  HERMITFS_FIELDS(rescue, entries)
};

// The reply is empty once all deltas have been sent.
struct ReadRescue : ConnectionRequest<kRescueMethods + 3, std::vector<sync::Delta>> {
  uint64_t rescue = 0;
  HERMITFS_FIELDS(rescue)
};

}  // namespace hermitfs::msg
