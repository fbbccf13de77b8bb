#include <cstdlib>

#include "agent/seed_staging.h"
#include "agent/services.h"
#include "base/worker.h"

namespace hermitfs {
namespace {

class SeedService final : public Service {
 public:
  explicit SeedService(Agent& agent) : agent_(agent) {
    Server& server = agent.server();
    server.handle_later<msg::BeginSeed>([this](auto request, auto respond) {
      worker_.post([=, this, root = agent_.root_path()] { respond(begin(root, request)); });
    });
    server.handle_later<msg::SeedDeltas>([this](auto batch, auto respond) {
      worker_.post(
          [this, batch = std::move(batch), respond]() mutable { respond(add(std::move(batch))); });
    });
    server.handle_later<msg::PublishSeed>([this](auto, auto respond) {
      worker_.post([=, this, cache = agent_.digest_cache_path()] { respond(publish(cache)); });
    });
    server.handle_later<msg::AbandonSeed>([this](auto, auto respond) {
      worker_.post([this, respond] {
        end_with({ECANCELED, "the seed was abandoned"});
        respond(Status());
      });
    });
  }

 private:
  Result<bool> begin(const std::string& root, const msg::BeginSeed& request) {
    end_with({EPROTO, "no seed has begun"});
    SeedStaging::Path agent_folder = request.agent_folder;
    if (const char* home = std::getenv("HOME"); home != nullptr && !agent_folder.empty())
      agent_folder = home / agent_folder;
    staging_ = TRY(SeedStaging::prepare(root, agent_folder, request));
    return staging_ != nullptr;
  }

  // A stage is no part of the workspace, so writing there need not be fenced against a newer agent.
  Status add(msg::SeedDeltas batch) {
    if (!staging_) return ended_;
    const Status added = staging_->add(std::move(batch));
    return added ? added : end_with(added.error());
  }

  Result<bool> publish(const std::string& digest_cache) {
    if (!staging_) return ended_;
    if (const Status finished = staging_->finish(); !finished) return end_with(finished.error());
    staging_->save_digests(digest_cache);
    bool accepted = false;
    const Status published = agent_.server().fenced([&]() -> Status {
      accepted = TRY(staging_->publish());
      return {};
    });
    if (!published) return end_with(published.error().within("cannot publish the seed"));
    staging_->remove_abandoned();
    end_with({EPROTO, "the seed is over"});
    return accepted;
  }

  Error end_with(Error error) {
    staging_.reset();
    return ended_ = std::move(error);
  }

  Agent& agent_;
  std::unique_ptr<SeedStaging> staging_;
  Error ended_{EPROTO, "no seed has begun"};  // the answer while there is no staging
  Worker worker_;                             // last, so that its jobs end first
};

}  // namespace

std::unique_ptr<Service> make_seed_service(Agent& agent) {
  return std::make_unique<SeedService>(agent);
}

}  // namespace hermitfs
