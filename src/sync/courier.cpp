#include "sync/courier.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/text.h"
#include "sync/gate.h"

namespace hermitfs::sync {
namespace {

// Below this size, a file is sent again sooner than its chunks are compared.
constexpr uint64_t kLeastChunkedSize = 256 << 10;
constexpr size_t kShipmentsAtOnce = 4096;
constexpr size_t kMostParcelBytes = 1 << 20;
// The last attempt at a change reuses nothing.
constexpr int kMostAttempts = 3;

bool moves_aside(const Change& change) { return change.aside && change.to == Role::kSandbox; }

uint16_t owners_access(const Node& node) {
  return node.is_folder() ? S_IRUSR | S_IXUSR : node.is_file() ? S_IRUSR : 0;
}

bool needs_content(const Change& change) {
  return change.source.is_file() && change.source.size > 0 && !moves_aside(change) &&
         !change.source.same_content(change.expected);
}

}  // namespace

void Courier::stock(std::string content) {
  parcel_bytes_ += content.size() + sizeof(Parcels::value_type);
  if (parcel_bytes_ <= kMostParcelBytes) parcels_.try_emplace(Digest::of(content), content);
}

Result<bool> Courier::send(Role to, std::vector<Change> changes, const Meter& meter) {
  if (changes.empty()) return true;
  // Copies are made before any file is replaced, since it may be the one to copy from.
  std::ranges::stable_partition(changes, [&](const Change& change) {
    return !change.expected.is_folder() && !change.aside &&
           (change.source.is_folder() ||
            (needs_content(change) && ledger_.find_copy(to, change.source)));
  });

  Parcels parcels;
  if (to == Role::kHost) {
    parcels.swap(parcels_);
    parcel_bytes_ = 0;
  }
  bool plain = true;
  std::map<Digest, RelPath> shipped;
  for (auto change = changes.begin(); change != changes.end();) {
    std::vector<Shipment> shipments;
    for (; change != changes.end() && shipments.size() < kShipmentsAtOnce; ++change) {
      Shipment& shipment = shipments.emplace_back(pack(*change));
      find_reuse(*change, shipment, shipped);
      plain &= !change->aside && !shipment.twin && !shipment.shares_chunks;
      under_way_[to].push_back(std::move(*change));
    }
    TRY(transfer(*sides_[opposite(to)], *sides_[to], shipments, parcels, meter));
  }
  return plain;
}

void Courier::find_reuse(const Change& change, Shipment& shipment,
                         std::map<Digest, RelPath>& shipped) const {
  if (!needs_content(change) || attempts_at(change) == kMostAttempts - 1) return;
  shipment.twin = ledger_.find_copy(change.to, change.source);
  if (shipment.twin || change.source.size < kLeastChunkedSize) return;
  const auto [first, is_first] = shipped.try_emplace(change.source.digest, shipment.step.path);
  if (!is_first) shipment.twin = first->second;
  shipment.shares_chunks = is_first && shipment.step.expected.size >= kLeastChunkedSize;
}

Shipment Courier::pack(const Change& change) const {
  if (moves_aside(change)) return {.step = {.path = change.path, .aside = change.aside}};
  Step step{.path = change.aside.value_or(change.path),
            .expected = change.aside ? Node() : change.expected,
            .wanted = change.source};
  if (change.keeps_mode) step.wanted.mode = change.expected.mode;
  // Or the host could neither sync nor undo it again.
  if (change.to == Role::kHost && ::geteuid() != 0) step.wanted.mode |= owners_access(step.wanted);
  if (step.wanted.is_file()) {
    const Node& earlier = ledger_.at(change.path).agreed.nodes[opposite(change.to)];
    const bool keeps_time =
        step.wanted.same_content(step.expected) && earlier.mtime_ns == step.wanted.mtime_ns;
    step.wanted.mtime_ns =
        keeps_time ? step.expected.mtime_ns : clock_gap_.translate(step.wanted.mtime_ns, change.to);
  }
  return {.step = std::move(step), .origin = change.path};
}

Status Courier::book(Role to, const Outcome& outcome) {
  if (under_way_[to].empty())
    return Error{EPROTO, "the agent reports a change that nobody asked for"};
  const Change change = std::move(under_way_[to].front());
  under_way_[to].pop_front();
  if (outcome.code == 0) {
    land(change, outcome.landed);
    return {};
  }
  const bool raced = outcome.code == kRaced;
  setbacks_[change.path] = {
      change, {outcome.code, outcome.message}, raced ? attempts_at(change) + 1 : kMostAttempts};
  if (raced) {
    doubts_.host.push_back(change.path);
    doubts_.sandbox.push_back(change.path);
  }
  return {};
}

void Courier::settle_by_looking(Role to) {
  for (const Change& change : std::exchange(under_way_[to], {})) {
    const Node found = ledger_.at(change.path).now[to];
    if (change.aside) {
      if (!ledger_.at(*change.aside).now[to].absent()) announce_conflict(change);
    } else if (found != change.expected && found.same_content(change.source)) {
      land(change, found);
    }
  }
}

void Courier::land(const Change& change, const Node& landed) {
  setbacks_.erase(change.path);
  const Role to = change.to;
  if (change.aside) {
    ledger_.observe(to, moves_aside(change) ? change.path : *change.aside, landed);
    if (moves_aside(change))
      doubts_.sandbox.push_back(*change.aside);
    else  // so that the copy does not come again once it is merged and deleted
      ledger_.agree(change.path, {.nodes = {change.expected, change.source}, .supplied = true});
    return announce_conflict(change);
  }
  const Agreement earlier = ledger_.at(change.path).agreed;
  Agreement agreement;
  agreement.nodes[opposite(to)] = change.source;
  agreement.nodes[to] = landed;
  // A mode that this side had changed is still to go the other way.
  if (change.keeps_mode) agreement.nodes[to].mode = earlier.nodes[to].mode;
  agreement.supplied =
      to == Role::kSandbox
          ? change.source.carried() &&
                (earlier.supplied || !change.source.same_content(earlier.nodes.host))
          : landed.carried() && earlier.supplied && !change.expected.absent();
  ledger_.observe(to, change.path, landed);
  ledger_.agree(change.path, agreement);
  if (to == Role::kHost && landed.has_content() && !landed.same_content(change.expected))
    ledger_.note_arrival(change.path);
}

void Courier::announce_conflict(const Change& change) {
  const bool foreign = ledger_.at(*change.aside).agreed.foreign;
  remarks_.announce(
      fmt::format(
          fmt::runtime(foreign ? "{}: the sandbox had another version, which stays there as {}"
                               : "conflict: {}: both sides changed it; the host's version "
                                 "stays, and the sandbox's is {}"),
          printable(change.path.str()), printable(change.aside->str())),
      !foreign);
}

void Courier::forget() {
  under_way_ = {};
  setbacks_.clear();
}

int Courier::attempts_at(const Change& change) const {
  const auto found = setbacks_.find(change.path);
  if (found == setbacks_.end()) return 0;
  const Change& failed = found->second.change;
  const bool same = failed.to == change.to && failed.expected == change.expected &&
                    failed.source == change.source;
  return same ? found->second.attempts : 0;
}

std::optional<Remark> Courier::objection(const Change& change) const {
  if (attempts_at(change) < kMostAttempts) return std::nullopt;
  return remark_on_failure(change.to, setbacks_.at(change.path).error);
}

void Courier::forgive_vanished() {
  std::erase_if(setbacks_,
                [this](const auto& setback) { return !ledger_.rows().contains(setback.first); });
}

bool Courier::forgive(Role to) {
  return std::erase_if(setbacks_, [&](const auto& setback) {
           const auto& [change, error, attempts] = setback.second;
           return change.to == to && (to == Role::kSandbox || error.code != kRefused);
         }) > 0;
}

}  // namespace hermitfs::sync
