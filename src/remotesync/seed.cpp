#include "remotesync/seed.h"

#include <atomic>
#include <deque>
#include <thread>

#include "base/text.h"
#include "history/seed_recorder.h"
#include "policy/symlink_rule.h"
#include "policy/workspace_rules.h"
#include "sync/background_sink.h"
#include "sync/diff.h"
#include "tree/tree_walk.h"
#include "wire/seed_messages.h"

namespace hermitfs {
namespace {

// Removing what a killed seed left, or merging a large one, may take long on a slow disk.
constexpr Clock::duration kSeedDeadline = 30min;

// A folder of the host that goes up.
struct SeedSource {
  std::shared_ptr<PinnedTree> tree;
  Rules rules;
  bool for_agent_folder = false;

  static Result<SeedSource> open(const std::string& path, bool root_is_home, bool for_agent) {
    auto tree = TRY(PinnedTree::pin(path));
    Rules rules = TRY(WorkspaceRules(tree->root_path(), root_is_home).current_on_host());
    return SeedSource{std::move(tree), std::move(rules), for_agent};
  }

  std::optional<LeftOut> why_left_out(const RelPath& path, const Attr& attr) const {
    const Verdict verdict = rules.judge(path, Rules::type_of(attr.mode));
    if (!verdict.goes_up()) return explain(path, verdict);
    if (attr.is_file() || attr.is_folder() || attr.is_symlink()) return {};
    return LeftOut{path, "FIFOs, sockets and devices are not copied"};
  }

  Status adapt(sync::Delta& delta) const {
    sync::Node& node = delta.wanted;
    if (!node.is_syncable()) {
      Error error = sync::describe_unreadable(delta).within(printable(tree->root_path()));
      error.message += "; mend that, or name it in .hermitignore, and try again";
      return error;
    }
    if (for_agent_folder && node.is_file()) node.mode &= ~(S_IWUSR | S_IWGRP | S_IWOTH);
    if (node.is_symlink() && delta.data.starts_with('/')) {
      delta.data = contained_target(delta.path, delta.data, tree->root_path()).value_or(delta.data);
      node.size = delta.data.size();
    }
    return {};
  }
};

// Counts what will go up, on a thread of its own so that the upload need not wait for it.
class SeedCounter {
 public:
  explicit SeedCounter(const std::vector<SeedSource>& sources)
      : thread_([this, &sources](const std::stop_token& stop) {
          done_ = std::ranges::all_of(sources, [&](const SeedSource& source) {
            return static_cast<bool>(count(source, stop));
          });
        }) {}

  // A workspace may grow after it was measured, and the totals are never less than what is done.
  void fill_in(SeedProgress& progress) const {
    if (!done_) return;
    progress.total_files = std::max(files_, progress.files);
    progress.total_bytes = std::max(bytes_, progress.bytes);
  }

 private:
  Status count(const SeedSource& source, const std::stop_token& stop) {
    const PinnedTree::Burst burst(*source.tree);
    TreeWalk walk(*source.tree);
    TRY(walk.enter({}));
    while (const std::optional<TreeWalk::Item> item = TRY(walk.next())) {
      if (stop.stop_requested()) return os_error("count", EINTR);
      if (source.why_left_out(item->path, item->attr)) continue;
      if (item->attr.is_folder()) std::ignore = walk.enter(item->path);
      if (!item->attr.is_file()) continue;
      ++files_;
      bytes_ += item->attr.size;
    }
    return {};
  }

  uint64_t files_ = 0;
  uint64_t bytes_ = 0;
  std::atomic<bool> done_ = false;  // publishes the two above
  std::jthread thread_;
};

// The part of a seed after the agent has agreed to it.
class SeedUpload final : sync::Sink {
 public:
  SeedUpload(Link& link, uint64_t connection, const SeedOptions& options)
      : link_(link),
        options_(options),
        sending_{.connection = connection, .deadline = kSeedDeadline} {}

  Result<SeedReport> run(const std::vector<SeedSource>& sources) {
    if (options_.progress) counter_.emplace(sources);
    if (options_.history != nullptr) recorder_.emplace(*options_.history);
    for (const SeedSource& source : sources) TRY(send(source));

    const Permit waiting = link_.count_wait();
    // The publish cannot be called back, so it does not queue behind much that an interrupt
    // should stop.
    while (in_flight_.size() > 1) TRY(await_oldest());
    TRY(InterruptScope::check());
    const auto published = link_.start(msg::PublishSeed{}, sending_);
    // While the sandbox flushes. If this fails, the first listing starts the history instead.
    if (recorder_ && !recorder_->store()) recorder_.reset();
    while (!in_flight_.empty()) TRY(await_oldest());
    if (!TRY(published.take())) return SeedReport{};
    if (recorder_)
      std::ignore = recorder_->published(options_.placement == SeedOptions::Placement::kInPlace);

    report_.seeded = true;
    if (options_.progress)
      options_.progress({report_.files, report_.bytes, report_.files, report_.bytes});
    return std::move(report_);
  }

 private:
  struct Sent {
    Future<Done> stored;
    uint64_t files = 0;
    uint64_t bytes = 0;
  };

  Status send(const SeedSource& source) {
    const auto goes = [&](const RelPath& path, const Attr& attr) {
      auto left = source.why_left_out(path, attr);
      if (!left) return true;
      // That folder is copied only once, so no later line of .hermitignore would send the path.
      if (source.for_agent_folder)
        left = LeftOut{left->path, "in the agent workspace, " + left->why};
      if (++report_.left_out_count <= SeedReport::kMaxListed) report_.left_out.push_back(*left);
      return false;
    };
    source_ = &source;
    if (options_.send_tree && !source.for_agent_folder) return options_.send_tree(*this);
    sync::BackgroundSink sink(
        [this](std::vector<sync::Delta> deltas) { return apply(std::move(deltas)); });
    TRY(sync::send_diff(*source.tree, {}, sink, goes));
    return sink.finish();
  }

  Status apply(std::vector<sync::Delta> deltas) override {
    TRY(InterruptScope::check());
    Sent sent;
    for (sync::Delta& delta : deltas) {
      TRY(source_->adapt(delta));
      if (recorder_ && !source_->for_agent_folder) recorder_->add(delta);
      if (!delta.wanted.is_file()) continue;
      sent.files += delta.last ? 1 : 0;
      sent.bytes += delta.data.size() + delta.hole;
    }
    SendOptions sending = sending_;
    sending.bulk = true;
    // A batch that could not be sent must end the seed here, before the publish can follow it.
    const auto deliver = [stored = sent.stored](Status reply) { stored.set(std::move(reply)); };
    TRY(link_.send(
        msg::SeedDeltas{.for_agent_folder = source_->for_agent_folder, .deltas = std::move(deltas)},
        deliver, std::move(sending)));
    in_flight_.push_back(std::move(sent));
    while (!in_flight_.empty() && in_flight_.front().stored.ready()) TRY(await_oldest());
    return {};
  }

  Status await_oldest() {
    const Sent sent = std::move(in_flight_.front());
    in_flight_.pop_front();
    TRY(sent.stored.take());
    report_.files += sent.files;
    report_.bytes += sent.bytes;
    if (!counter_ || Clock::now() < next_progress_) return {};
    next_progress_ = Clock::now() + 50ms;
    SeedProgress progress{report_.files, report_.bytes};
    counter_->fill_in(progress);
    options_.progress(progress);
    return {};
  }

  Link& link_;
  const SeedOptions& options_;
  const SendOptions sending_;
  std::optional<SeedCounter> counter_;
  const SeedSource* source_ = nullptr;  // that is being sent
  std::optional<history::SeedRecorder> recorder_;
  std::deque<Sent> in_flight_;  // bounded by the Link's window
  Clock::time_point next_progress_;
  SeedReport report_;
};

Result<SeedReport> seed_over(Link& link, uint64_t connection, const SeedOptions& options) {
  std::vector<SeedSource> sources;
  sources.push_back(TRY(SeedSource::open(options.workspace, link.welcome().root_is_home(), false)));
  if (!options.agent_workspace.empty()) {
    if (options.agent_folder.empty())
      return Error{EINVAL, "the agent workspace has no folder to go to in the sandbox"};
    sources.push_back(TRY(SeedSource::open(options.agent_workspace, false, true)));
  }
  const msg::BeginSeed begin{.in_place = options.placement == SeedOptions::Placement::kInPlace,
                             .root_mode = TRY(sources.front().tree->stat({})).mode,
                             .agent_folder = sources.size() > 1 ? options.agent_folder : ""};
  if (!TRY(link.call(begin, {.connection = connection, .deadline = kSeedDeadline})))
    return SeedReport{};
  auto report = SeedUpload(link, connection, options).run(sources);
  // If this does not arrive, the agent's exit or the next seed removes the stage.
  if (!report) std::ignore = link.call(msg::AbandonSeed{}, {.connection = connection});
  return report;
}

}  // namespace

Result<bool> holds_workspace(Link& link) {
  if (!link.welcome().root) return false;
  const Permit held = link.hold();
  const uint64_t connection = TRY(link.connect());
  const Result<bool> begun =
      link.call(msg::BeginSeed{}, {.connection = connection, .deadline = kSeedDeadline});
  if (begun.code() == EBUSY) return false;
  if (!TRY(begun)) return true;
  TRY(link.call(msg::AbandonSeed{}, {.connection = connection}));
  return false;
}

Result<SeedReport> seed(Link& link, const SeedOptions& options) {
  const Permit held = link.hold();
  auto report = seed_over(link, TRY(link.connect()), options);
  if (report.code() == ECONNRESET)
    return Error{ECONNRESET, "the connection was lost during the seed; mount again to finish it"};
  if (!report) return report.error().within("cannot seed the sandbox");
  TRY(link.pin(false));
  return report;
}

}  // namespace hermitfs
