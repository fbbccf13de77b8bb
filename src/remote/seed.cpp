#include "remote/seed.h"

#include <atomic>
#include <deque>
#include <thread>

#include "base/text.h"
#include "remote/seed_manifest.h"
#include "tree/symlink_rule.h"
#include "tree/workspace_rules.h"
#include "wire/packer.h"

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
    Rules rules = TRY(WorkspaceRules(tree->root_path(), root_is_home).current());
    return SeedSource{std::move(tree), std::move(rules), for_agent};
  }

  // A walk never enters what stays home, and no other verdict on a folder keeps anything there.
  std::optional<LeftOut> why_it_stays(const RelPath& path, const Attr& attr) const {
    const Verdict verdict = rules.judge_entry({}, path, Rules::kind_of(attr.mode));
    if (!verdict.goes_up()) return explain(path, verdict);
    if (attr.is_file() || attr.is_folder() || attr.is_symlink()) return {};
    return LeftOut{path, "FIFOs, sockets and devices are not copied"};
  }

  Status adapt(Piece& piece) const {
    if (piece.problem != 0) {
      Error error = unreadable(piece).within(printable(tree->root_path()));
      error.message += "; mend that, or name it in .hermitignore, and try again";
      return error;
    }
    if (for_agent_folder && S_ISREG(piece.mode)) piece.mode &= ~(S_IWUSR | S_IWGRP | S_IWOTH);
    if (S_ISLNK(piece.mode) && piece.data.starts_with('/')) {
      piece.data = contained_target(piece.path, piece.data, tree->root_path()).value_or(piece.data);
      piece.size = piece.data.size();
    }
    return {};
  }
};

// Counts what will go up, on a thread of its own so that the upload need not wait for it.
class SeedMeasure {
 public:
  explicit SeedMeasure(const std::vector<SeedSource>& sources)
      : thread_([this, &sources](const std::stop_token& stop) { count(sources, stop); }) {}

  // A workspace may grow after it was measured, and the totals are never less than what is done.
  void fill_in(SeedProgress& progress) const {
    if (!done_) return;
    progress.total_files = std::max(files_, progress.files);
    progress.total_bytes = std::max(bytes_, progress.bytes);
  }

 private:
  void count(const std::vector<SeedSource>& sources, const std::stop_token& stop) {
    for (const SeedSource& source : sources) {
      auto walk = OrderedWalk::start(*source.tree, [&](const RelPath& path, const Attr& attr) {
        return !source.why_it_stays(path, attr);
      });
      if (!walk) return;
      while (const auto step = walk->next()) {
        if (stop.stop_requested()) return;
        if (!step->attr.is_file()) continue;
        ++files_;
        bytes_ += step->attr.size;
      }
    }
    done_ = true;
  }

  uint64_t files_ = 0;
  uint64_t bytes_ = 0;
  std::atomic<bool> done_ = false;  // publishes the two above
  std::jthread thread_;
};

// The part of a seed after the agent has agreed to it.
class SeedUpload {
 public:
  SeedUpload(Link& link, uint64_t connection, const SeedOptions& options)
      : link_(link),
        options_(options),
        sending_{.connection = connection, .deadline = kSeedDeadline} {}

  Result<SeedReport> run(const std::vector<SeedSource>& sources) {
    if (options_.progress) measure_.emplace(sources);
    if (!options_.manifest_path.empty()) {
      ::unlink(options_.manifest_path.c_str());  // it would be an earlier sandbox's
      manifest_ = TRY(ManifestWriter::create(options_.manifest_path));
    }
    for (const SeedSource& source : sources) TRY(send(source));

    const Lease waiting = link_.count_wait();
    const auto published = link_.start(msg::PublishSeed{}, sending_);
    while (!in_flight_.empty()) TRY(settle_oldest());
    if (!TRY(published.take()).yes) return SeedReport{};
    if (manifest_) TRY(manifest_->publish());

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
      auto left = source.why_it_stays(path, attr);
      if (!left) return true;
      if (source.for_agent_folder) left->why = "in the agent workspace, " + left->why;
      if (++report_.left_out_count <= SeedReport::kMaxListed) report_.left_out.push_back(*left);
      return false;
    };
    Packer packer(*source.tree, TRY(OrderedWalk::start(*source.tree, goes)));
    for (;;) {
      msg::SeedPieces batch{source.for_agent_folder, packer.next()};
      if (batch.pieces.empty()) return source.tree->check_root();
      for (Piece& piece : batch.pieces) TRY(source.adapt(piece));
      if (manifest_ && !source.for_agent_folder) TRY(manifest_->add(batch.pieces));
      TRY(send(batch));
    }
  }

  Status send(const msg::SeedPieces& batch) {
    TRY(InterruptScope::check());
    Sent sent;
    for (const Piece& piece : batch.pieces) {
      if (!S_ISREG(piece.mode)) continue;
      sent.files += piece.is_last() ? 1 : 0;
      const uint64_t end = piece.offset + piece.data.size();
      sent.bytes += end - (piece.offset == 0 ? 0 : last_end_);  // holes count as done
      last_end_ = end;
    }
    SendOptions sending = sending_;
    sending.bulk = true;
    // A batch that never left must end the seed here, before the publish can follow it.
    const auto deliver = [stored = sent.stored](Status reply) { stored.set(std::move(reply)); };
    TRY(link_.send(batch, deliver, std::move(sending)));
    in_flight_.push_back(std::move(sent));
    while (!in_flight_.empty() && in_flight_.front().stored.ready()) TRY(settle_oldest());
    return {};
  }

  Status settle_oldest() {
    const Sent sent = std::move(in_flight_.front());
    in_flight_.pop_front();
    TRY(sent.stored.take());
    report_.files += sent.files;
    report_.bytes += sent.bytes;
    if (!measure_ || Clock::now() < next_progress_) return {};
    next_progress_ = Clock::now() + 50ms;
    SeedProgress progress{report_.files, report_.bytes};
    measure_->fill_in(progress);
    options_.progress(progress);
    return {};
  }

  Link& link_;
  const SeedOptions& options_;
  const SendOptions sending_;
  std::optional<SeedMeasure> measure_;
  std::optional<ManifestWriter> manifest_;
  std::deque<Sent> in_flight_;  // bounded by the Link's window
  uint64_t last_end_ = 0;       // of the latest piece sent, in its file
  Clock::time_point next_progress_;
  SeedReport report_;
};

Result<std::vector<SeedSource>> open_seed_sources(const SeedOptions& options,
                                                  const msg::Welcome& welcome) {
  std::vector<SeedSource> sources;
  sources.push_back(TRY(SeedSource::open(options.workspace, welcome.root_is_home(), false)));
  if (options.agent_workspace.empty()) return sources;
  if (options.agent_folder.empty())
    return Error{EINVAL, "the agent workspace has no folder to go to in the sandbox"};
  sources.push_back(TRY(SeedSource::open(options.agent_workspace, false, true)));
  return sources;
}

Result<SeedReport> seed_over(Link& link, uint64_t connection, const SeedOptions& options) {
  const auto sources = TRY(open_seed_sources(options, link.welcome()));
  const msg::BeginSeed begin{.in_place = options.placement == SeedOptions::Placement::kInPlace,
                             .root_mode = TRY(sources.front().tree->stat({})).mode,
                             .agent_folder = sources.size() > 1 ? options.agent_folder : ""};
  if (!TRY(link.call(begin, {.connection = connection, .deadline = kSeedDeadline})).yes)
    return SeedReport{};
  auto report = SeedUpload(link, connection, options).run(sources);
  // Should this not arrive, the agent's exit or the next seed removes the stage.
  if (!report) std::ignore = link.call(msg::AbandonSeed{}, {.connection = connection});
  return report;
}

}  // namespace

Result<SeedReport> seed(Link& link, const SeedOptions& options) {
  const Lease held = link.hold();
  auto report = seed_over(link, TRY(link.connect()), options);
  if (report.code() == ECONNRESET)
    return Error{ECONNRESET, "the connection was lost during the seed; mount again to finish it"};
  if (!report) return report.error().within("cannot seed the sandbox");
  TRY(link.pin(false));
  return report;
}

}  // namespace hermitfs
