#include "remotesync/sync_peer.h"

#include <fmt/format.h>

#include <condition_variable>
#include <deque>

#include "base/text.h"
#include "wire/sync_messages.h"

namespace hermitfs {
namespace {

static_assert(sync::kBatchBytes == kPieceSize);

// For requests that may wait behind the hashing of a whole tree. A dead link is noticed sooner.
constexpr auto kScanDeadline = 30min;
// Reports that the engine has yet to take.
constexpr size_t kMostInboxBytes = 64 << 20;
constexpr size_t kLongestMessage = 1000;

Error session_lost() { return {ECONNRESET, "the connection to the sandbox was lost"}; }

Error folders_overlap() {
  return {EINVAL,
          "the folders on the host and in the sandbox are the same one, or one lies in the other; "
          "choose folders that are apart"};
}

Error malformed(std::string_view what) {
  return {EPROTO, fmt::format("the sandbox's agent sent {}", what)};
}

bool is_well_formed(const sync::Node& node) {
  using sync::Kind;
  if (node.kind > Kind::kLast) return false;
  if (node.absent()) return node == sync::Node();
  if (node.is_syncable() && (node.mode & ~sync::kSyncedModeBits) != 0) return false;
  if (node.is_file()) return node.size <= sync::kMaxFileSize;
  if (node.is_symlink()) return node.size > 0 && node.size <= RelPath::kMaxLength;
  return node.size == 0 && node.digest == Digest();
}

// Returns roughly the memory that it takes.
Result<size_t> check_report(sync::Report& report) {
  size_t bytes = sizeof report;
  for (sync::Outcome& outcome : report.outcomes) {
    if (!is_well_formed(outcome.result)) return malformed("an impossible file");
    outcome.message = printable(outcome.message.substr(0, kLongestMessage));
    bytes += sizeof outcome + outcome.message.size();
  }
  for (const RelPath& path : report.postponed) bytes += sizeof path + path.str().size();
  for (const auto& [path, node, content, open] : report.updates) {
    if (path.is_root() || !is_well_formed(node))
      return malformed("an impossible type, mode or size for " + printable(path.str()));
    bytes += sizeof(sync::Update) + path.str().size() + (content ? content->size() : 0);
  }
  return bytes;
}

Status check_contents(const sync::ExtentData& contents, const std::vector<uint64_t>& lengths) {
  const bool fits = std::ranges::equal(
      contents, lengths,
      [](const std::string& piece, uint64_t length) { return piece.size() <= length; });
  return fits ? Status() : malformed("other data than was asked for");
}

}  // namespace

// One session's reports, in the order that the agent gave them. Replies that come after the session
// was closed still end up here, and are never read.
class SyncPeer::Inbox {
 public:
  explicit Inbox(uint64_t session) : session_(session) {}
  uint64_t session() const { return session_; }

  void expect() {
    const Lock lock(mutex_);
    ++awaited_;
  }

  // `lists` is false for a report that says nothing of updates.
  void deliver(Result<sync::Report> report, bool awaited, bool lists) {
    const Result<size_t> bytes = report ? check_report(*report) : report.error();
    const Lock lock(mutex_);
    if (awaited) --awaited_;
    changed_.notify_all();
    if (!health_) return;
    if (!bytes) {
      health_ = bytes.error();
    } else if (bytes_ + *bytes > kMostInboxBytes) {
      health_ = malformed("a flood of changes");
    } else {
      if (lists) more_ = report->more;
      if (lists) unwatched_ = report->unwatched;
      if (report->empty()) return;
      bytes_ += *bytes;
      reports_.emplace_back(std::move(*report), *bytes);
    }
  }

  Status health() const {
    const Lock lock(mutex_);
    return health_;
  }

  static Permit count_exact_snapshot(const std::shared_ptr<Inbox>& box) {
    const Lock lock(box->mutex_);
    ++box->exact_snapshots_;
    return Permit(box.get(), [box](void*) {
      const Lock end_lock(box->mutex_);
      --box->exact_snapshots_;
      box->changed_.notify_all();
    });
  }

  Status await_exact_snapshots() {
    Lock lock(mutex_);
    return wait_until(changed_, lock,
                      [this]() REQUIRES(mutex_) { return exact_snapshots_ == 0 || !health_; });
  }

  bool is_busy() const {
    const Lock lock(mutex_);
    return awaited_ > 0 && health_;
  }

  // Empty once no more is awaited. Reports are handed out as they come, so that the engine records
  // them while the agent works on.
  Result<std::optional<sync::Report>> take() {
    Lock lock(mutex_);
    TRY(wait_until(changed_, lock, [this]() REQUIRES(mutex_) {
      return awaited_ == 0 || !health_ || !reports_.empty();
    }));
    if (reports_.empty()) {
      TRY(health_);
      return std::nullopt;
    }
    auto [report, bytes] = std::move(reports_.front());
    reports_.pop_front();
    bytes_ -= bytes;
    return std::move(report);
  }

  // Whether the latest updates were cut short.
  bool has_more() const {
    const Lock lock(mutex_);
    return more_;
  }

  uint64_t unwatched() const {
    const Lock lock(mutex_);
    return unwatched_;
  }

 private:
  const uint64_t session_;
  mutable Mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<sync::Report, size_t>> reports_ GUARDED_BY(mutex_);  // each with its size
  size_t bytes_ GUARDED_BY(mutex_) = 0;
  size_t awaited_ GUARDED_BY(mutex_) = 0;
  size_t exact_snapshots_ GUARDED_BY(mutex_) = 0;  // without a reply
  bool more_ GUARDED_BY(mutex_) = false;
  uint64_t unwatched_ GUARDED_BY(mutex_) = 0;
  Status health_ GUARDED_BY(mutex_);
};

// The agent's facts, and the host's clock before and after.
struct SyncPeer::Probe {
  msg::SyncFacts facts;
  int64_t asked_ns = 0;
  int64_t answered_ns = 0;
};

SyncPeer::SyncPeer(Link& link, std::string sandbox_id, const std::string& host_folder)
    : link_(link),
      sandbox_id_(std::move(sandbox_id)),
      host_location_(host_folder.empty() ? sync::FolderLocation()
                                         : sync::FolderLocation::of(host_folder)) {}

SyncPeer::~SyncPeer() { close(); }

void SyncPeer::mirror(std::function<void()> wake) {
  mirrors_ = true;
  follow(std::move(wake));
}

void SyncPeer::follow(std::function<void()> wake) {
  wake_ = std::move(wake);
  link_.on<msg::SyncDirty>([this](msg::SyncDirty) {
    if (!dirty_.exchange(true)) wake_();
    return Status();
  });
  link_.on<msg::SyncUpdates>([this](msg::SyncUpdates event) -> Status {
    if (!event.report.outcomes.empty()) return malformed("outcomes of changes nobody asked for");
    if (const auto box = inbox(); box && (*box)->session() == event.session)
      (*box)->deliver(std::move(event.report), false, true);
    wake_();
    return {};
  });
  link_.on_connected(wake_);
}

// The root is the one that was pinned last. If that is gone, open() finds out.
Result<sync::Peer::Root> SyncPeer::connect() {
  close();
  connection_ = TRY(link_.connect());
  const msg::Welcome welcome = link_.welcome();
  if (!welcome.root) return replace_root();
  root_ = welcome.root->attr.id;
  return Root{fmt::format("{} {} {}", sandbox_id_, root_.inode, root_.birth_ns),
              welcome.root_is_home()};
}

Error SyncPeer::replace_root() {
  Error gone{ESTALE, "the remote folder was moved, replaced or removed"};
  if (!mirrors_) return gone;
  // Where a bind mount still shows the deleted folder, only a new agent can see another.
  if (TRY(link_.pin(true)).attr.links == 0) link_.reconnect(gone.message);
  return gone;
}

Future<SyncPeer::Probe> SyncPeer::start_probe() {
  Future<Probe> probe;
  const auto deliver = [probe, asked_ns = wall_clock_ns()](Result<msg::SyncFacts> facts) {
    if (!facts) return probe.set(facts.error());
    probe.set(Probe{std::move(*facts), asked_ns, wall_clock_ns()});
  };
  if (Status sent = link_.send(msg::SyncProbe{}, deliver, {.connection = connection_}); !sent)
    probe.set(sent.error());
  return probe;
}

Status SyncPeer::check(const Probe& probe) {
  const msg::SyncFacts& facts = probe.facts;
  if (facts.root != root_) return replace_root();
  root_location_ = facts.location;
  if (root_location_.overlaps(host_location_)) return folders_overlap();
  return facts.clock_ns < 0 ? malformed("a time before 1970") : Status();
}

Status SyncPeer::check_apart(const std::string& folder) const {
  return root_location_.overlaps(sync::FolderLocation::of(folder)) ? folders_overlap() : Status();
}

Result<sync::Peer::Opening> SyncPeer::open(const RuleSet& rules, const sync::BucketSums& assumed) {
  static std::atomic<uint64_t> sessions = 0;
  const auto box = std::make_shared<Inbox>(++sessions);
  {
    const Lock lock(mutex_);
    inbox_ = box;
  }
  caught_up_ = false;
  const msg::SyncOpen request{.session = box->session(),
                              .root = root_,
                              .rules = rules,
                              .assumed = assumed,
                              .mirrors = mirrors_};
  const Future<Opening> actual;
  const auto opened = [box, actual](Result<msg::SyncOpened> reply) {
    if (!reply) return actual.set(reply.error());
    box->deliver(std::move(reply->report), false, true);
    actual.set(Opening{.actual = std::move(reply->actual), .boot = Digest::of(reply->boot).hex()});
  };
  const Future<Probe> probed = start_probe();
  TRY(link_.send(request, opened, {.connection = connection_, .deadline = kScanDeadline}));
  is_requested_ = true;
  const Permit waiting = link_.count_wait();
  const Probe probe = TRY(probed.take());
  TRY(check(probe));
  Opening opening = TRY(actual.take());
  if (opening.actual.sums.size() != assumed.sums.size())
    return malformed("a summary of the wrong size");
  opening.min_skew_ns = probe.facts.clock_ns - probe.answered_ns;
  opening.max_skew_ns = probe.facts.clock_ns - probe.asked_ns;
  return opening;
}

// Here and in close() the reply is not awaited: if the request is lost, so is its session.
void SyncPeer::caught_up() {
  if (!std::exchange(caught_up_, true)) ask(msg::SyncCaughtUp{});
}

void SyncPeer::close() {
  is_requested_ = false;
  if (is_open()) ask(msg::SyncClose{});
  mid_file_.reset();
  waiting_.reset();
  const Lock lock(mutex_);
  inbox_.reset();
}

bool SyncPeer::is_open() const { return inbox() && link_.connection() == connection_; }

bool SyncPeer::is_busy() const {
  const auto box = inbox();
  return box && (*box)->is_busy();
}

uint64_t SyncPeer::unwatched() const {
  const auto box = inbox();
  return box ? (*box)->unwatched() : 0;
}

Result<std::shared_ptr<SyncPeer::Inbox>> SyncPeer::inbox() const {
  const Lock lock(mutex_);
  if (!inbox_) return session_lost();
  return inbox_;
}

template <class Request>
Status SyncPeer::send_for_report(const Request& request, SendOptions options, bool awaited,
                                 Permit until_reply) {
  const std::shared_ptr<Inbox> box = TRY(inbox());
  const auto deliver = [box, awaited, until_reply, wake = wake_](Result<sync::Report> report) {
    box->deliver(std::move(report), awaited, std::is_same_v<Request, msg::SyncScan>);
    if (wake && !box->is_busy()) wake();
  };
  options.connection = connection_;
  options.deadline = kScanDeadline;
  if (awaited) box->expect();
  return link_.send(request, deliver, std::move(options));
}

Status SyncPeer::scan(sync::ScanMode scan_mode, std::vector<RelPath> rehash) {
  dirty_ = false;
  // Nothing depends on a background scan, so a command's turn does not wait for it.
  const bool awaited = scan_mode != sync::ScanMode::kBackground || !rehash.empty();
  return send_for_report(msg::SyncScan{.scan_mode = scan_mode, .rehash = std::move(rehash)}, {},
                         awaited);
}

Status SyncPeer::snapshot(const Snapshot& wanted) {
  if (!takes_snapshots()) return session_lost();
  const std::shared_ptr<Inbox> box = TRY(inbox());
  dirty_ = false;
  return send_for_report(
      msg::SyncScan{
          .scan_mode = wanted.scan_mode, .snapshot = wanted.number, .exact = wanted.exact},
      {}, wanted.awaited, wanted.exact ? Inbox::count_exact_snapshot(box) : nullptr);
}

Status SyncPeer::await_snapshots() {
  const auto box = inbox();
  return box ? (*box)->await_exact_snapshots() : Status();
}

void SyncPeer::release_snapshots(uint64_t number) { ask(msg::SyncRelease{.snapshot = number}); }

Status SyncPeer::apply(std::vector<sync::Delta> deltas) {
  const bool ends_file = deltas.back().last;
  if (!ends_file && !mid_file_) mid_file_ = link_.hold();
  TRY(send_for_report(msg::SyncApply{.deltas = std::move(deltas)}, {.bulk = true}, true));
  if (ends_file) mid_file_.reset();
  return {};
}

Status SyncPeer::stage(std::vector<sync::Delta> deltas) {
  const std::shared_ptr<Inbox> box = TRY(inbox());
  TRY(box->health());
  return send_for_report(msg::SyncStage{.deltas = std::move(deltas)}, {.bulk = true}, true);
}

Status SyncPeer::publish_stage() { return send_for_report(msg::SyncPublishStage{}, {}, true); }

Result<std::optional<sync::Report>> SyncPeer::next_report() {
  mid_file_.reset();
  const std::shared_ptr<Inbox> box = TRY(inbox());
  for (;;) {
    if (!waiting_ && box->is_busy()) waiting_ = link_.count_wait();
    Result<std::optional<sync::Report>> taken = box->take();
    if (!taken || !box->is_busy()) waiting_.reset();
    std::optional<sync::Report> report = TRY(std::move(taken));
    if (report || !box->has_more()) return report;
    TRY(scan(sync::ScanMode::kNone, {}));
  }
}

Future<sync::ExtentData> SyncPeer::read(std::vector<sync::Extent> extents) {
  // More of a file follows if the last piece is a whole one.
  if (extents.back().length < kPieceSize)
    mid_file_.reset();
  else if (!mid_file_)
    mid_file_ = link_.hold();
  std::vector<uint64_t> lengths;
  size_t bytes = 0;
  for (const sync::Extent& extent : extents) bytes += lengths.emplace_back(extent.length);

  Future<sync::ExtentData> contents;
  const auto deliver = [contents, lengths, waiting = link_.count_wait()](auto reply) {
    const Status checked = reply ? check_contents(*reply, lengths) : Status();
    contents.set(checked ? std::move(reply) : checked.error());
  };
  const Status sent = [&]() -> Status {
    return link_.send(msg::SyncRead{.extents = std::move(extents)}, deliver,
                      {TRY(link_.reserve(bytes)), connection_, kScanDeadline});
  }();
  if (!sent) contents.set(sent.error());
  return contents;
}

template <class Request>
Future<typename Request::Reply> SyncPeer::ask(const Request& request) {
  return link_.start(request, {.connection = connection_, .deadline = kScanDeadline});
}

Future<sync::Chunks> SyncPeer::chunks(const sync::ChunkQuery& query) {
  return ask(msg::SyncChunks{.query = query});
}

Future<Done> SyncPeer::precheck(const sync::Delta& first) {
  return ask(msg::SyncPrecheck{.first = first});
}

Future<Done> SyncPeer::flush(std::vector<RelPath> paths) {
  return ask(msg::SyncFlush{.paths = std::move(paths)});
}

}  // namespace hermitfs
