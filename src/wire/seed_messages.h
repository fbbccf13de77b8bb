#pragma once

// The deltas of sync::send_diff() as messages: up for the seed, down for the rescue archive.

#include <cstdint>
#include <string>
#include <vector>

#include "sync/manifest.h"
#include "wire/sync_messages.h"

namespace hermitfs::msg {

struct SeedAnswer {
  bool accepted = false;  // false if the sandbox has a workspace already
  HERMITFS_FIELDS(accepted)
};

// Removes what killed seeds left, and makes the stages. A seed ends with its connection.
struct BeginSeed : ConnectionRequest<kSeedMethods + 1, SeedAnswer> {
  bool in_place = false;
  uint32_t root_mode = 0;
  std::string agent_folder;  // empty for none
  HERMITFS_FIELDS(in_place, root_mode, agent_folder)
};

struct SeedDeltas : ConnectionRequest<kSeedMethods + 2, Done> {
  bool for_agent_folder = false;
  std::vector<sync::Delta> deltas;
  HERMITFS_FIELDS(for_agent_folder, deltas)
};

// It fails if any request of this seed did, so it need not wait for their replies.
struct PublishSeed : ConnectionRequest<kSeedMethods + 3, SeedAnswer> {};

struct AbandonSeed : ConnectionRequest<kSeedMethods + 4, Done> {};

// Starts a rescue, and ends any earlier one.
struct BeginRescue : ConnectionRequest<kRescueMethods + 1, Done> {
  uint64_t rescue = 0;  // names it in the requests below
  HERMITFS_FIELDS(rescue)
};

// All of these come before the first ReadRescue.
struct ExtendManifest : ConnectionRequest<kRescueMethods + 2, Done> {
  uint64_t rescue = 0;
  sync::Manifest entries;
  HERMITFS_FIELDS(rescue, entries)
};

struct RescueDeltas {
  std::vector<sync::Delta> deltas;  // none once all have been sent
  HERMITFS_FIELDS(deltas)
};

struct ReadRescue : ConnectionRequest<kRescueMethods + 3, RescueDeltas> {
  uint64_t rescue = 0;
  HERMITFS_FIELDS(rescue)
};

}  // namespace hermitfs::msg
