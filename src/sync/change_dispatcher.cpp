#include "sync/change_dispatcher.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/text.h"

namespace hermitfs::sync {
namespace {

// Below this size, sending a file again is quicker than comparing its chunks.
constexpr uint64_t kMinChunkedSize = 256 << 10;
constexpr size_t kItemsAtOnce = 4096;
constexpr size_t kMaxInlineBytes = 1 << 20;
// Until its checkpoint a copy is only in memory. If it is renamed meanwhile, sync deletes the
// original, and a power cut could then take both. Closing that gap is cheap for this many files.
constexpr size_t kMostToWriteBack = 16;
// The last attempt at a change reuses nothing.
constexpr int kMaxAttempts = 3;

bool needs_content(const Change& change) {
  return change.source.is_file() && change.source.size > 0 && !change.aside &&
         !change.source.same_content(change.expected);
}

bool is_large(const Change& change) {
  return needs_content(change) && change.source.size >= kLargeFile;
}

}  // namespace

void ChangeDispatcher::cache_content(std::string content) {
  inline_bytes_ += content.size() + sizeof(InlineContents::value_type);
  if (inline_bytes_ <= kMaxInlineBytes) inline_contents_.try_emplace(Digest::of(content), content);
}

bool ChangeDispatcher::is_bulk(const Change& change) const {
  return is_large(change) && !sync_state_.find_copy(change.to, change.source);
}

Result<bool> ChangeDispatcher::send(Role to, std::vector<Change> changes,
                                    const OnProgress& progress) {
  if (changes.empty()) return true;
  // Copies are made before any file is replaced, since it may be the one to copy from.
  std::ranges::stable_partition(changes, [&](const Change& change) {
    return !change.expected.is_folder() && !change.aside &&
           (change.source.is_folder() ||
            (needs_content(change) && sync_state_.find_copy(to, change.source)));
  });
  std::ranges::stable_partition(changes, [&](const Change& change) { return !is_bulk(change); });

  TransferOptions options{.progress = progress, .should_pause = should_pause_};
  if (to == Role::kHost) {
    options.inline_contents.swap(inline_contents_);
    inline_bytes_ = 0;
  }
  bool plain = true;
  std::map<Digest, RelPath> sent_ahead;
  for (auto change = changes.begin(); change != changes.end();) {
    std::vector<TransferItem> items;
    for (; change != changes.end() && items.size() < kItemsAtOnce; ++change) {
      TransferItem& item = items.emplace_back(TRY(prepare(*change, sent_ahead)));
      item.delta.starts_writeback =
          item.delta.moved || (changes.size() <= kMostToWriteBack && !is_large(*change));
      plain &= !change->aside && !item.local_copy && !item.shares_chunks && !item.needs_precheck;
      in_flight_[to].push_back(std::move(*change));
    }
    const size_t sent = TRY(transfer(*sides_[opposite(to)], *sides_[to], items, options));
    if (sent == items.size()) continue;
    for (; items.size() > sent; items.pop_back(), in_flight_[to].pop_back()) {
      if (items.back().rest.empty()) continue;
      const Change& unfinished = in_flight_[to].back();
      paused_[unfinished.path] = {unfinished, std::move(items.back())};
    }
    return Error{kPaused, "a large file is on its way"};
  }
  return plain;
}

Result<TransferItem> ChangeDispatcher::prepare(const Change& change,
                                               std::map<Digest, RelPath>& sent_ahead) {
  if (auto paused = paused_.extract(change.path)) {
    if (paused.mapped().change == change) return std::move(paused.mapped().item);
    TRY(cancel(paused.mapped().change, paused.mapped().item));
  }
  TransferItem item = make_item(change);
  find_reuse(change, item, sent_ahead);
  item.may_pause = is_bulk(change);
  // Asking the sandbox would hold up a run of new files, of which hardly any is refused.
  item.needs_precheck = is_large(change) && (change.to == Role::kHost || change.expected.is_file());
  return item;
}

Status ChangeDispatcher::cancel(const Change& change, const TransferItem& item) {
  return sides_[change.to]->apply({{.path = item.delta.path, .last = false}});
}

Status ChangeDispatcher::cancel_stale() {
  for (auto next = paused_.begin(); next != paused_.end();) {
    const auto paused = next++;
    const auto& [change, item] = paused->second;
    const Both<Node>& now = sync_state_.at(change.path).now;
    if (now[change.to] == change.expected && now[opposite(change.to)] == change.source) continue;
    TRY(cancel(change, item));
    paused_.erase(paused);
  }
  return {};
}

void ChangeDispatcher::find_reuse(const Change& change, TransferItem& item,
                                  std::map<Digest, RelPath>& sent_ahead) const {
  if (!needs_content(change) || attempts_at(change) == kMaxAttempts - 1) return;
  item.local_copy = sync_state_.find_copy(change.to, change.source);
  // The former name may have new content already, as after the rotation of a log.
  item.delta.moved =
      item.local_copy && item.delta.expected.absent() &&
      !sync_state_.at(*item.local_copy).now[opposite(change.to)].same_content(change.source);
  if (item.local_copy || change.source.size < kMinChunkedSize) return;
  const auto [first, is_first] = sent_ahead.try_emplace(change.source.digest, item.delta.path);
  if (!is_first) item.local_copy = first->second;
  item.shares_chunks = is_first && item.delta.expected.size >= kMinChunkedSize;
}

TransferItem ChangeDispatcher::make_item(const Change& change) const {
  if (change.aside) return {.delta = {.path = change.path, .aside = change.aside}};
  Delta delta{.path = change.path, .expected = change.expected, .wanted = change.source};
  if (change.keeps_mode) delta.wanted.mode = change.expected.mode;
  if (change.to == Role::kHost && ::geteuid() != 0)
    delta.wanted.mode |= owner_read_bits(delta.wanted);
  if (delta.wanted.is_file()) {
    const Node& earlier = sync_state_.at(change.path).base.nodes[opposite(change.to)];
    const bool keeps_time =
        delta.wanted.same_content(delta.expected) && earlier.mtime_ns == delta.wanted.mtime_ns;
    delta.wanted.mtime_ns = keeps_time ? delta.expected.mtime_ns
                                       : clock_skew_.translate(delta.wanted.mtime_ns, change.to);
  }
  return {.delta = std::move(delta), .origin = change.path};
}

Status ChangeDispatcher::record_outcome(Role to, const Outcome& outcome) {
  if (in_flight_[to].empty()) return unasked_outcome();
  const Change change = std::move(in_flight_[to].front());
  in_flight_[to].pop_front();
  if (outcome.code == 0) {
    record_success(change, outcome.result);
    if (outcome.split_hard_link && split_links_[to].count++ == 0)
      split_links_[to].first = change.path;
    return {};
  }
  // After two races, a large file waits until its side reports it again, which is throttled.
  const bool retries =
      outcome.code == kRaced && !(is_large(change) && failures_.contains(change.path));
  failures_[change.path] = {
      change, {outcome.code, outcome.message}, retries ? attempts_at(change) + 1 : kMaxAttempts};
  if (retries) {
    stale_.host.push_back(change.path);
    stale_.sandbox.push_back(change.path);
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

void ChangeDispatcher::infer_outcomes(Role to) {
  for (const Change& change : std::exchange(in_flight_[to], {})) infer_outcome(change);
}

void ChangeDispatcher::infer_outcome(const Change& change) {
  const Node found = sync_state_.at(change.path).now[change.to];
  if (change.aside) {
    if (!sync_state_.at(*change.aside).now[change.to].absent()) announce_conflict(change);
  } else if (found == change.expected) {
    return;
  } else if (found.same_content(change.source)) {
    if (!found.same_content(change.expected) || found.mode == change.source.mode)
      record_success(change, found);
  } else if (found.same_content(change.expected) && found.mtime_ns != change.expected.mtime_ns &&
             change.source.has_content()) {
    // The file was touched, or else the change came and was taken back. So both count as edits.
    BaselineEntry entry = sync_state_.at(change.path).base;
    entry.nodes[change.to] = change.source;
    sync_state_.set_base(change.path, entry);
  }
}

void ChangeDispatcher::record_success(const Change& change, const Node& result) {
  failures_.erase(change.path);
  const Role to = change.to;
  if (to == Role::kSandbox) recorder_.pushed(change.path, result);
  if (change.aside) {
    sync_state_.observe(to, change.path, result);
    stale_.sandbox.push_back(*change.aside);
    return announce_conflict(change);
  }
  const BaselineEntry earlier = sync_state_.at(change.path).base;
  BaselineEntry entry;
  entry.nodes[opposite(to)] = change.source;
  entry.nodes[to] = result;
  // If the receiver had changed the mode, that change must still be synced the other way.
  if (change.keeps_mode) entry.nodes[to].mode = earlier.nodes[to].mode;
  entry.supplied = to == Role::kSandbox
                       ? change.source.is_syncable() &&
                             (earlier.supplied || !change.source.same_content(earlier.nodes.host))
                       : earlier.supplied &&
                             (result.kind == change.expected.kind || earlier.nodes.host.absent()) &&
                             (result.size > 0 || change.expected.size == 0);
  sync_state_.observe(to, change.path, result);
  sync_state_.set_base(change.path, entry);
  if (to == Role::kHost && result.has_content() && !result.same_content(change.expected))
    sync_state_.note_arrival(change.path);
}

void ChangeDispatcher::announce_conflict(const Change& change) {
  const bool left_alone = sync_state_.at(*change.aside).base.left_alone;
  problems_.announce(
      fmt::format(
          fmt::runtime(left_alone ? "{}: the sandbox had another version, which stays there as {}"
                                  : "conflict: {}: both sides changed it; the host's version "
                                    "stays, and the sandbox's is {}"),
          printable(change.path.str()), printable(change.aside->str())),
      !left_alone);
}

void ChangeDispatcher::forget() {
  in_flight_ = {};
  failures_.clear();
  paused_.clear();
}

int ChangeDispatcher::attempts_at(const Change& change) const {
  const auto found = failures_.find(change.path);
  if (found == failures_.end()) return 0;
  const Change& failed = found->second.change;
  const bool same = failed.to == change.to && failed.expected == change.expected &&
                    failed.source == change.source;
  return same ? found->second.attempts : 0;
}

std::optional<Problem> ChangeDispatcher::veto(const Change& change) const {
  if (attempts_at(change) < kMaxAttempts) return std::nullopt;
  return problem_of_failure(change.to, failures_.at(change.path).error);
}

bool ChangeDispatcher::is_blocked(const RelPath& path) const {
  const auto found = failures_.find(path);
  return found != failures_.end() && found->second.error.code != kRaced;
}

void ChangeDispatcher::prune_failures() {
  std::erase_if(failures_, [this](const auto& failure) {
    return !sync_state_.rows().contains(failure.first);
  });
}

bool ChangeDispatcher::allow_retries(Role to) {
  return std::erase_if(failures_, [&](const auto& failure) {
           const auto& [change, error, attempts] = failure.second;
           const bool is_lasting = (to == Role::kHost && error.code == kRefused) ||
                                   (error.code == kRaced && is_large(change));
           return change.to == to && !is_lasting;
         }) > 0;
}

bool ChangeDispatcher::allow_retry_if_in_use(Role to, const RelPath& path) {
  const auto found = failures_.find(path);
  if (found == failures_.end() || found->second.change.to != to ||
      found->second.error.code != kInUse)
    return false;
  failures_.erase(found);
  return true;
}

}  // namespace hermitfs::sync
