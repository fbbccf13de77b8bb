#pragma once

#include <memory>

#include "agent/agent.h"
#include "agent/seed_staging.h"
#include "base/worker.h"

namespace hermitfs {

// Receives the seed. All of its work is done on one thread, in the order of the requests.
class SeedService final : public Service {
 public:
  explicit SeedService(Agent& agent);

 private:
  Result<bool> begin(const std::string& root, const msg::BeginSeed& request);
  Status add(msg::SeedDeltas batch);
  Result<bool> publish();
  Error end_with(Error error);

  Agent& agent_;
  std::unique_ptr<SeedStaging> staging_;
  Error ended_{EPROTO, "no seed has begun"};  // the answer while there is no staging
  Worker worker_;                             // last, so that its jobs end first
};

}  // namespace hermitfs
