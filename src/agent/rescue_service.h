#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "agent/agent.h"
#include "base/worker.h"
#include "wire/packer.h"

namespace hermitfs {

// Sends the whole workspace, but only the names of what is still as it was seeded. Content decides
// that, never a time. All of its work is done on one thread, in the order of the requests.
class RescueService final : public Service {
 public:
  explicit RescueService(Agent& agent);

 private:
  struct Rescue {
    uint64_t id = 0;
    std::shared_ptr<PinnedTree> tree;
    std::vector<Fingerprint> seeded;  // sorted once there is a packer
    std::optional<Packer> packer;
    bool done = false;
  };

  Status check(uint64_t id) const;
  Status learn(const msg::SeededPaths& request);
  Status start_packing();
  Result<msg::Rescued> next(uint64_t id);

  std::unique_ptr<Rescue> rescue_;
  Worker worker_;  // last, so that its jobs end first
};

}  // namespace hermitfs
