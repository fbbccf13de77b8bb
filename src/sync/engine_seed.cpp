// The part of the Engine that seeds a mirror: the first copy of a large workspace.
//
// A merge stores each file under a temporary name, and checks and renames it. For small files that
// costs twice what writing them does. So new folders and their small files are built in a stage, as
// remote mode's seed is, while the host's scan goes on. The merge that follows brings the rest.

#include <deque>

#include "sync/background_sink.h"
#include "sync/engine.h"

namespace hermitfs::sync {
namespace {

// Below this, the seed's two round trips cost more than it saves.
constexpr size_t kMinPathsToSeed = 4096;
// A cut loses all that is staged, so on a slow link the merge takes over after this time.
constexpr auto kLongestSeed = 60s;
// Of files that the scan has read and that are yet to be sent. Further ones are read again.
constexpr size_t kMaxScannedBytes = 8 << 20;

// A path that was staged, and what the host had there at the time.
struct SeededPath {
  const RelPath* path = nullptr;  // the key of its row; null if it was dropped on the way
  Node source;

  Change as_change() const { return {.to = Role::kSandbox, .path = *path, .source = source}; }
};

Status save_intents(const std::deque<SeededPath>& seeded, Baseline& baseline) {
  std::vector<Change> changes;
  for (const SeededPath& next : seeded) {
    if (next.path != nullptr) changes.push_back(next.as_change());
    if (changes.size() == kMinPathsToSeed) TRY(baseline.add_intents(std::exchange(changes, {})));
  }
  return baseline.add_intents(changes);
}

// Sends the SyncState's new paths to the Peer's stage, in RelPath's order.
class SeedSender final : Sink {
 public:
  SeedSender(const SyncState& sync_state, Replica& host, Peer& peer, ClockSkew clock_skew,
             const OnProgress& progress)
      : sync_state_(sync_state),
        host_(host),
        clock_skew_(clock_skew),
        options_{.progress = progress},
        stage_([&peer](std::vector<Delta> deltas) { return peer.stage(std::move(deltas)); }) {
    host_.index().on_hashed([this](const Digest& digest, std::string bytes) {
      scanned_bytes_ += sizeof(InlineContents::value_type) + bytes.size();
      if (scanned_bytes_ <= kMaxScannedBytes)
        options_.inline_contents.try_emplace(digest, std::move(bytes));
    });
  }
  SeedSender(const SeedSender&) = delete;
  SeedSender& operator=(const SeedSender&) = delete;
  ~SeedSender() override { host_.index().on_hashed(nullptr); }

  // Goes on up to and with the path `last`; for null, to the end. It stops early once it is late.
  Status send_up_to(const RelPath* last) {
    const SyncState::Table& rows = sync_state_.rows();
    std::vector<TransferItem> items;
    for (auto row = rows.upper_bound(passed_);
         row != rows.end() && (last == nullptr || row->first <= *last) && !is_late(); ++row) {
      passed_ = row->first;
      if (!takes(*row)) continue;
      const SeededPath& next = seeded_.emplace_back(SeededPath{&row->first, row->second.now.host});
      items.push_back({.delta = {.path = passed_, .wanted = stored_as(next)}, .origin = passed_});
      if (items.size() == kMinPathsToSeed) TRY(send(items));
    }
    TRY(send(items));
    options_.inline_contents.clear();
    scanned_bytes_ = 0;
    return {};
  }

  // Returns once the Peer has been given it all.
  Status finish() { return stage_.finish(); }
  // Returns once it will give the Peer nothing more.
  void stop() { stage_.stop(); }

  bool is_late() const { return Clock::now() > deadline_; }
  const std::deque<SeededPath>& seeded() const { return seeded_; }

  Node stored_as(const SeededPath& seeded) const {
    Node node = seeded.source;
    if (node.is_file()) node.mtime_ns = clock_skew_.translate(node.mtime_ns, Role::kSandbox);
    return node;
  }

 private:
  bool takes(const Row& row) {
    const auto& [path, state] = row;
    const Node& node = state.now.host;
    if (!node.is_syncable() || node.size > kBatchBytes || !state.now.sandbox.absent() ||
        state.base != BaselineEntry())
      return false;
    while (!folder_.contains(path)) folder_ = folder_.parent();
    if (path.depth() != folder_.depth() + 1) return false;  // its folder is not in the stage
    // Each top-level entry takes a rename, which saves a file nothing, and which a read-only folder
    // refuses. But a .gitignore that came later would have the agent scan everything again.
    if (folder_.is_root() &&
        (node.is_folder() ? (node.mode & S_IWUSR) == 0 : !steers_rules(path.name())))
      return false;
    if (node.is_folder()) folder_ = path;
    return true;
  }

  Status send(std::vector<TransferItem>& items) {
    TRY(transfer(host_, *this, items, options_));
    items.clear();
    return {};
  }

  // Each path takes one delta. A file that has changed since the scan is left to the merge.
  Status apply(std::vector<Delta> deltas) override {
    std::vector<Delta> intact;
    for (Delta& delta : deltas) {
      SeededPath& seeded = seeded_[applied_++];
      if (delta.wanted.is_folder() || Digest::of(delta.data) == delta.wanted.digest)
        intact.push_back(std::move(delta));
      else
        seeded.path = nullptr;
    }
    return stage_.apply(std::move(intact));
  }

  const SyncState& sync_state_;
  Replica& host_;
  const ClockSkew clock_skew_;
  TransferOptions options_;  // its inline contents are what the scan has read
  size_t scanned_bytes_ = 0;
  const Clock::time_point deadline_ = Clock::now() + kLongestSeed;
  RelPath passed_;  // the latest path that was considered
  RelPath folder_;  // the innermost staged folder at or above that
  std::deque<SeededPath> seeded_;
  size_t applied_ = 0;
  BackgroundSink stage_;
};

}  // namespace

// As after a merge, the new baseline entries are provisional until a checkpoint has flushed them.
Status Engine::seed(const OnProgress& progress) {
  TRY(scan_and_open(ScanMode::kPartial));
  const Index& index = host_.index();
  while (index.records().size() < kMinPathsToSeed) {
    if (index.is_whole()) return {};
    TRY(scan_and_open(ScanMode::kPartial));
  }

  SeedSender sender(sync_state_, host_, peer_, dispatcher_.clock_skew(), progress);
  const auto send_and_publish = [&]() -> Status {
    for (;;) {
      TRY(sender.send_up_to(index.first_unentered()));
      if (index.is_whole() || sender.is_late()) break;
      TRY(scan_host(ScanMode::kPartial));
    }
    TRY(sender.finish());
    if (sender.seeded().empty()) return {};
    must_infer_intents_ = true;
    TRY(save_intents(sender.seeded(), *baseline_));
    TRY(peer_.publish_stage());
    return read_reports(Role::kSandbox);
  };
  const Status published = send_and_publish();
  sender.stop();
  if (published.code() == EINTR || sender.seeded().empty()) return published;
  // After any other failure, a new session tells what has arrived, and the merge sends the rest.
  if (!published) return open_session();

  TRY(peer_.scan(ScanMode::kFull, {}));
  for (const SeededPath& seeded : sender.seeded())
    if (seeded.path != nullptr)
      dispatcher_.record_success(seeded.as_change(), sender.stored_as(seeded));
  must_infer_intents_ = false;
  return save();
}

}  // namespace hermitfs::sync
