#pragma once

// The steps of sync::send_diff() as messages: up for the seed, down for the rescue archive.

#include <cstdint>
#include <string>
#include <vector>

#include "sync/manifest.h"
#include "sync/side.h"
#include "wire/protocol.h"

namespace hermitfs::msg {

struct SeedAnswer {
  bool yes = false;  // no if the sandbox has a workspace already
  HERMITFS_FIELDS(yes)
};

// Reclaims what killed seeds left, and makes the folders that the steps go to. A seed lives and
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

struct SeedSteps {
  static constexpr Method kMethod = kSeedMethods + 2;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = Done;

  bool for_agent_folder = false;
  std::vector<sync::Step> steps;
  HERMITFS_FIELDS(for_agent_folder, steps)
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
struct ExtendManifest {
  static constexpr Method kMethod = kRescueMethods + 2;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = Done;

  uint64_t rescue = 0;
  sync::Manifest entries;
  HERMITFS_FIELDS(rescue, entries)
};

struct RescuedSteps {
  std::vector<sync::Step> steps;  // none once all have been sent
  HERMITFS_FIELDS(steps)
};

struct NextRescued {
  static constexpr Method kMethod = kRescueMethods + 3;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = RescuedSteps;

  uint64_t rescue = 0;
  HERMITFS_FIELDS(rescue)
};

}  // namespace hermitfs::msg
