#pragma once

#include <memory>

#include "agent/agent.h"
#include "base/worker.h"

namespace hermitfs {

// Sends how the workspace differs from a manifest, as fast as the host asks for it.
class RescueService final : public Service {
 public:
  explicit RescueService(Agent& agent);
  ~RescueService() override;

 private:
  class Rescue;

  Result<Rescue*> find(uint64_t id) const;

  std::shared_ptr<Rescue> rescue_;
  Worker worker_;
};

}  // namespace hermitfs
