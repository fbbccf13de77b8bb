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
  // `hooks` may be null.
  Replica(std::shared_ptr<PinnedTree> tree, Rules rules, std::string cache_path, ApplyHooks* hooks)
      : index_(std::move(tree), std::move(rules), std::move(cache_path)), applier_(index_, hooks) {}

  Status scan(ScanMode scan_mode, std::vector<RelPath> rehash) override;
  Status apply(std::vector<Delta> deltas) override;
  Result<std::optional<Report>> next_report() override;
  Future<ExtentData> read(std::vector<Extent> extents) override;
  Future<Chunks> chunks(const ChunkQuery& query) override;
  Future<Done> precheck(const Delta& first) override;
  Future<Done> flush(std::vector<RelPath> paths) override;
  // The work of flush(), for any thread, and safe to run after this object is gone.
  std::function<Status()> flush_job(std::vector<RelPath> paths) const;

  // The two halves of next_report(). Findings come as many at a time as fit a message.
  Report take_outcomes() { return {.outcomes = std::exchange(outcomes_, {})}; }
  Report take_updates();
  // Adds the content of small files to a report that names only a few.
  void attach_contents(Report& report);

  // Discards all unfinished changes.
  void abandon() { applier_.abandon(); }
  // Removes the temporary files of killed transfers, as far as scans have found them.
  void remove_abandoned();

  Index& index() { return index_; }
  const Index& index() const { return index_; }

 private:
  Result<std::string> read_extent(const Extent& extent);

  Index index_;
  Applier applier_;
  std::vector<Outcome> outcomes_;
  // The database of the latest read, whose next piece is likely to be asked for.
  std::optional<std::pair<RelPath, Content>> reading_;
  Worker flusher_;
};

}  // namespace hermitfs::sync
