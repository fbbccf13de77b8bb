#include "sync/change_dispatcher.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/text.h"
#include "sync/inbound_policy.h"

namespace hermitfs::sync {
namespace {

// Below this size, a file is sent again sooner than its chunks are compared.
constexpr uint64_t kLeastChunkedSize = 256 << 10;
constexpr size_t kShipmentsAtOnce = 4096;
constexpr size_t kMostInlineBytes = 1 << 20;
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

bool is_large(const Change& change) {
  return needs_content(change) && change.source.size >= kLargeFile;
}

}  // namespace

void ChangeDispatcher::stock(std::string content) {
  inline_bytes_ += content.size() + sizeof(InlineContents::value_type);
  if (inline_bytes_ <= kMostInlineBytes) inline_contents_.try_emplace(Digest::of(content), content);
}

bool ChangeDispatcher::is_bulk(const Change& change) const {
  return is_large(change) && !sync_state_.find_copy(change.to, change.source);
}

Result<bool> ChangeDispatcher::send(Role to, std::vector<Change> changes, const Meter& meter) {
  if (changes.empty()) return true;
  // Copies are made before any file is replaced, since it may be the one to copy from.
  std::ranges::stable_partition(changes, [&](const Change& change) {
    return !change.expected.is_folder() && !change.aside &&
           (change.source.is_folder() ||
            (needs_content(change) && sync_state_.find_copy(to, change.source)));
  });
  std::ranges::stable_partition(changes, [&](const Change& change) { return !is_bulk(change); });

  TransferOptions options{.meter = meter, .should_pause = should_pause_};
  if (to == Role::kHost) {
    options.inline_contents.swap(inline_contents_);
    inline_bytes_ = 0;
  }
  bool plain = true;
  std::map<Digest, RelPath> shipped;
  for (auto change = changes.begin(); change != changes.end();) {
    std::vector<Shipment> shipments;
    for (; change != changes.end() && shipments.size() < kShipmentsAtOnce; ++change) {
      const Shipment& shipment = shipments.emplace_back(TRY(prepare(*change, shipped)));
      plain &= !change->aside && !shipment.twin && !shipment.shares_chunks && !shipment.asks_first;
      under_way_[to].push_back(std::move(*change));
    }
    const size_t sent = TRY(transfer(*sides_[opposite(to)], *sides_[to], shipments, options));
    if (sent == shipments.size()) continue;
    for (; shipments.size() > sent; shipments.pop_back(), under_way_[to].pop_back()) {
      if (shipments.back().rest.empty()) continue;
      const Change& unfinished = under_way_[to].back();
      paused_[unfinished.path] = {unfinished, std::move(shipments.back())};
    }
    return Error{kPaused, "a large file is on its way"};
  }
  return plain;
}

Result<Shipment> ChangeDispatcher::prepare(const Change& change,
                                           std::map<Digest, RelPath>& shipped) {
  if (auto paused = paused_.extract(change.path)) {
    if (paused.mapped().change == change) return std::move(paused.mapped().shipment);
    TRY(cancel(paused.mapped().change, paused.mapped().shipment));
  }
  Shipment shipment = pack(change);
  find_reuse(change, shipment, shipped);
  shipment.may_pause = is_bulk(change);
  // Asking the sandbox would hold up a run of new files, of which hardly any is refused.
  shipment.asks_first = is_large(change) && (change.to == Role::kHost || change.expected.is_file());
  return shipment;
}

Status ChangeDispatcher::cancel(const Change& change, const Shipment& shipment) {
  return sides_[change.to]->apply({{.path = shipment.step.path, .last = false}});
}

Status ChangeDispatcher::cancel_stale() {
  for (auto next = paused_.begin(); next != paused_.end();) {
    const auto paused = next++;
    const auto& [change, shipment] = paused->second;
    const Both<Node>& now = sync_state_.at(change.path).now;
    if (now[change.to] == change.expected && now[opposite(change.to)] == change.source) continue;
    TRY(cancel(change, shipment));
    paused_.erase(paused);
  }
  return {};
}

void ChangeDispatcher::find_reuse(const Change& change, Shipment& shipment,
                                  std::map<Digest, RelPath>& shipped) const {
  if (!needs_content(change) || attempts_at(change) == kMostAttempts - 1) return;
  shipment.twin = sync_state_.find_copy(change.to, change.source);
  shipment.step.moved = shipment.twin && shipment.step.expected.absent() &&
                        sync_state_.at(*shipment.twin).now[opposite(change.to)].absent();
  if (shipment.twin || change.source.size < kLeastChunkedSize) return;
  const auto [first, is_first] = shipped.try_emplace(change.source.digest, shipment.step.path);
  if (!is_first) shipment.twin = first->second;
  shipment.shares_chunks = is_first && shipment.step.expected.size >= kLeastChunkedSize;
}

Shipment ChangeDispatcher::pack(const Change& change) const {
  if (moves_aside(change)) return {.step = {.path = change.path, .aside = change.aside}};
  Step step{.path = change.aside.value_or(change.path),
            .expected = change.aside ? Node() : change.expected,
            .wanted = change.source};
  if (change.keeps_mode) step.wanted.mode = change.expected.mode;
  // Or the host could neither sync nor undo it again.
  if (change.to == Role::kHost && ::geteuid() != 0) step.wanted.mode |= owners_access(step.wanted);
  if (step.wanted.is_file()) {
    const Node& earlier = sync_state_.at(change.path).agreed.nodes[opposite(change.to)];
    const bool keeps_time =
        step.wanted.same_content(step.expected) && earlier.mtime_ns == step.wanted.mtime_ns;
    step.wanted.mtime_ns =
        keeps_time ? step.expected.mtime_ns : clock_gap_.translate(step.wanted.mtime_ns, change.to);
  }
  return {.step = std::move(step), .origin = change.path};
}

Status ChangeDispatcher::book(Role to, const Outcome& outcome) {
  if (under_way_[to].empty())
    return Error{EPROTO, "the agent reports a change that nobody asked for"};
  const Change change = std::move(under_way_[to].front());
  under_way_[to].pop_front();
  if (outcome.code == 0) {
    land(change, outcome.landed);
    if (outcome.split_hard_link && split_links_[to].count++ == 0)
      split_links_[to].first = change.path;
    return {};
  }
  // A large file that is raced twice is left until its side reports it again, which it does seldom.
  const bool retries =
      outcome.code == kRaced && !(is_large(change) && setbacks_.contains(change.path));
  setbacks_[change.path] = {
      change, {outcome.code, outcome.message}, retries ? attempts_at(change) + 1 : kMostAttempts};
  if (retries) {
    doubts_.host.push_back(change.path);
    doubts_.sandbox.push_back(change.path);
  }
  return {};
}

void ChangeDispatcher::announce_split_links() {
  for (const Role role : {Role::kHost, Role::kSandbox}) {
    const auto [first, count] = std::exchange(split_links_[role], {});
    if (count == 0) continue;
    problems_.announce(
        fmt::format("{}{}: a hard link was split {}; the file's other names there keep what it was",
                    printable(first.str()), count > 1 ? fmt::format(" and {} more", count - 1) : "",
                    place_of(role)));
  }
}

void ChangeDispatcher::settle_by_looking(Role to) {
  for (const Change& change : std::exchange(under_way_[to], {})) {
    const Node found = sync_state_.at(change.path).now[to];
    if (change.aside) {
      if (!sync_state_.at(*change.aside).now[to].absent()) announce_conflict(change);
    } else if (found != change.expected && found.same_content(change.source)) {
      land(change, found);
    }
  }
}

void ChangeDispatcher::land(const Change& change, const Node& landed) {
  setbacks_.erase(change.path);
  const Role to = change.to;
  if (change.aside) {
    sync_state_.observe(to, moves_aside(change) ? change.path : *change.aside, landed);
    if (moves_aside(change))
      doubts_.sandbox.push_back(*change.aside);
    else  // so that the copy does not come again once it is merged and deleted
      sync_state_.agree(change.path, {.nodes = {change.expected, change.source}, .supplied = true});
    return announce_conflict(change);
  }
  const Agreement earlier = sync_state_.at(change.path).agreed;
  Agreement agreement;
  agreement.nodes[opposite(to)] = change.source;
  agreement.nodes[to] = landed;
  // A mode that this side had changed is still to go the other way.
  if (change.keeps_mode) agreement.nodes[to].mode = earlier.nodes[to].mode;
  agreement.supplied =
      to == Role::kSandbox
          ? change.source.carried() &&
                (earlier.supplied || !change.source.same_content(earlier.nodes.host))
          : earlier.supplied && landed.kind == change.expected.kind &&
                (landed.size > 0 || change.expected.size == 0);
  sync_state_.observe(to, change.path, landed);
  sync_state_.agree(change.path, agreement);
  if (to == Role::kHost && landed.has_content() && !landed.same_content(change.expected))
    sync_state_.note_arrival(change.path);
}

void ChangeDispatcher::announce_conflict(const Change& change) {
  const bool foreign = sync_state_.at(*change.aside).agreed.foreign;
  problems_.announce(
      fmt::format(
          fmt::runtime(foreign ? "{}: the sandbox had another version, which stays there as {}"
                               : "conflict: {}: both sides changed it; the host's version "
                                 "stays, and the sandbox's is {}"),
          printable(change.path.str()), printable(change.aside->str())),
      !foreign);
}

void ChangeDispatcher::forget() {
  under_way_ = {};
  setbacks_.clear();
  paused_.clear();
}

int ChangeDispatcher::attempts_at(const Change& change) const {
  const auto found = setbacks_.find(change.path);
  if (found == setbacks_.end()) return 0;
  const Change& failed = found->second.change;
  const bool same = failed.to == change.to && failed.expected == change.expected &&
                    failed.source == change.source;
  return same ? found->second.attempts : 0;
}

std::optional<Problem> ChangeDispatcher::objection(const Change& change) const {
  if (attempts_at(change) < kMostAttempts) return std::nullopt;
  return problem_of_failure(change.to, setbacks_.at(change.path).error);
}

bool ChangeDispatcher::is_blocked(const RelPath& path) const {
  const auto found = setbacks_.find(path);
  return found != setbacks_.end() && found->second.error.code != kRaced;
}

void ChangeDispatcher::forgive_vanished() {
  std::erase_if(setbacks_, [this](const auto& setback) {
    return !sync_state_.rows().contains(setback.first);
  });
}

bool ChangeDispatcher::forgive(Role to) {
  return std::erase_if(setbacks_, [&](const auto& setback) {
           const auto& [change, error, attempts] = setback.second;
           const bool is_lasting = (to == Role::kHost && error.code == kRefused) ||
                                   (error.code == kRaced && is_large(change));
           return change.to == to && !is_lasting;
         }) > 0;
}

bool ChangeDispatcher::forgive_in_use(Role to, const RelPath& path) {
  const auto found = setbacks_.find(path);
  if (found == setbacks_.end() || found->second.change.to != to ||
      found->second.error.code != kInUse)
    return false;
  setbacks_.erase(found);
  return true;
}

}  // namespace hermitfs::sync
