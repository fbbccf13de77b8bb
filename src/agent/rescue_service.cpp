#include "agent/rescue_service.h"

#include <algorithm>

namespace hermitfs {

RescueService::RescueService(Agent& agent) {
  Server& server = agent.server();
  server.handle_later<msg::BeginRescue>([this, &agent](auto request, auto respond) {
    worker_.post([=, this, tree = agent.tree()] {
      if (!tree) return respond(tree.error());
      rescue_ = std::make_unique<Rescue>();
      rescue_->id = request.rescue;
      rescue_->tree = *tree;
      respond(Status());
    });
  });
  server.handle_later<msg::SeededPaths>([this](auto request, auto respond) {
    worker_.post([this, request = std::move(request), respond] { respond(learn(request)); });
  });
  server.handle_later<msg::NextRescued>([this](auto request, auto respond) {
    worker_.post([=, this] { respond(next(request.rescue)); });
  });
}

Status RescueService::check(uint64_t id) const {
  if (rescue_ && rescue_->id == id) return {};
  return Error{ECANCELED, "another rescue has begun"};
}

Status RescueService::learn(const msg::SeededPaths& request) {
  TRY(check(request.rescue));
  rescue_->seeded.insert(rescue_->seeded.end(), request.paths.begin(), request.paths.end());
  return {};
}

Status RescueService::start_packing() {
  std::vector<Fingerprint>& seeded = rescue_->seeded;
  std::ranges::sort(seeded, {}, &Fingerprint::identity);
  const auto is_unchanged = [&seeded](const Piece& first, const auto& digest) {
    const Digest identity = Fingerprint::identity_of(first.path, first.mode, first.size);
    const auto found = std::ranges::lower_bound(seeded, identity, {}, &Fingerprint::identity);
    if (found == seeded.end() || found->identity != identity) return false;
    const Result<Digest> now = digest();
    return now && *now == found->data;
  };
  OrderedWalk walk = TRY(OrderedWalk::start(*rescue_->tree));
  rescue_->packer.emplace(*rescue_->tree, std::move(walk), is_unchanged);
  return {};
}

Result<msg::Rescued> RescueService::next(uint64_t id) {
  TRY(check(id));
  if (rescue_->done) return msg::Rescued{};
  if (!rescue_->packer) TRY(start_packing());
  msg::Rescued batch{rescue_->packer->next()};
  if (batch.pieces.empty()) {
    TRY(rescue_->tree->check_root());
    rescue_->done = true;
    rescue_->packer.reset();
    rescue_->seeded = std::vector<Fingerprint>();
  }
  return batch;
}

}  // namespace hermitfs
