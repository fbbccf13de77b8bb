#pragma once

#include <memory>
#include <string>
#include <vector>

#include "sync/apply.h"
#include "sync/index.h"
#include "sync/side.h"

namespace hermitfs::sync {

// A side on this machine's disk: the host's workspace in the daemon, and the sandbox's in the
// agent. Every call has taken effect when it returns. One thread at a time may use an object.
class Replica final : public Side {
 public:
  // `keeper` may be null.
  Replica(std::shared_ptr<PinnedTree> tree, Rules rules, std::string cache_path, Keeper* keeper)
      : index_(std::move(tree), std::move(rules), std::move(cache_path)),
        applier_(index_, keeper) {}

  Status look(Depth depth, std::vector<RelPath> doubted) override;
  Status apply(std::vector<Step> steps) override;
  Result<std::optional<Report>> next_report() override;
  Future<Contents> read(std::vector<Extent> extents) override;
  Future<Chunks> chunks(const RelPath& path, uint64_t length, uint64_t average) override;

  // The two halves of next_report(). Findings come as many at a time as fit a message.
  Report take_outcomes() { return {.outcomes = std::exchange(outcomes_, {})}; }
  Report take_findings();
  // Adds the content of small files to a report that names only a few.
  void enclose_contents(Report& report);

  // Drops a change whose last step will not come.
  void abandon() { applier_.abandon(); }
  // Removes what killed transfers left, as far as scans have met it.
  void reclaim_drafts();

  Index& index() { return index_; }
  const Index& index() const { return index_; }

 private:
  Node node_at(const RelPath& path) const;
  Result<std::string> read_extent(const Extent& extent);

  Index index_;
  Applier applier_;
  std::vector<Outcome> outcomes_;
};

}  // namespace hermitfs::sync
