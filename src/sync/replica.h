#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/worker.h"
#include "sync/apply.h"
#include "sync/index.h"
#include "sync/side.h"

namespace hermitfs::sync {

// A side on this machine's disk: the host's workspace in the daemon, and the sandbox's in the
// agent. Every call but flush() has taken effect when it returns. One thread at a time may use an
// object.
class Replica final : public Side {
 public:
  // `keeper` may be null.
  Replica(std::shared_ptr<PinnedTree> tree, Rules rules, std::string cache_path, ApplyHooks* hooks)
      : index_(std::move(tree), std::move(rules), std::move(cache_path)), applier_(index_, hooks) {}

  Status look(Depth depth, std::vector<RelPath> doubted) override;
  Status apply(std::vector<Step> steps) override;
  Result<std::optional<Report>> next_report() override;
  Future<Contents> read(std::vector<Extent> extents) override;
  Future<Chunks> chunks(const ChunkQuery& query) override;
  Future<Done> admit(const Step& first) override;
  Future<Done> flush(std::vector<RelPath> paths) override;
  // The work of flush(), for any thread, and safe to run after this object is gone.
  std::function<Status()> flush_job(std::vector<RelPath> paths) const;

  // The two halves of next_report(). Findings come as many at a time as fit a message.
  Report take_outcomes() { return {.outcomes = std::exchange(outcomes_, {})}; }
  Report take_findings();
  // Adds the content of small files to a report that names only a few.
  void enclose_contents(Report& report);

  // Drops the changes whose last steps will not come.
  void abandon() { applier_.abandon(); }
  // Removes what killed transfers left, as far as scans have met it.
  void reclaim_drafts();

  Index& index() { return index_; }
  const Index& index() const { return index_; }

 private:
  Index::Record record_at(const RelPath& path) const;
  Result<std::string> read_extent(const Extent& extent);

  Index index_;
  Applier applier_;
  std::vector<Outcome> outcomes_;
  // The database of the latest read, whose next piece is likely to be asked for.
  std::optional<std::pair<RelPath, Content>> reading_;
  Worker flusher_;
};

}  // namespace hermitfs::sync
