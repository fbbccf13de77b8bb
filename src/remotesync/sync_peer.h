#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "sync/lineage.h"
#include "sync/peer.h"
#include "wire/link.h"

namespace hermitfs {

// The sandbox's side of a sync, over a Link. It checks and bounds all that the agent sends. An
// agent has one session, so a Link has one of these at a time.
class SyncPeer final : public sync::Peer {
 public:
  // A root that overlaps `host_folder` is refused.
  SyncPeer(Link& link, std::string sandbox_id, const std::string& host_folder);
  ~SyncPeer() override { close(); }

  // For mirror mode, before the Link is opened; close the Link before destroying this. The agent
  // then tells of its changes, and a root that is gone is made anew. `wake` runs on the Link's
  // thread whenever there may be something to do.
  void mirror(std::function<void()> wake);

  // For a caller that must know before it makes `host_folder`. open() checks the same.
  Status check_apart();

  Result<std::string> meet() override;
  Result<Opening> open(const RuleSet& rules, const sync::Summary& believed) override;
  void caught_up() override;
  void close() override;
  bool is_open() const override;
  bool is_busy() const override;
  bool is_dirty() const override { return dirty_; }
  // Of the latest session.
  uint64_t connection() const { return connection_; }

  Status look(sync::Depth depth, std::vector<RelPath> doubted) override;
  Status apply(std::vector<sync::Step> steps) override;
  Result<std::optional<sync::Report>> next_report() override;
  Future<sync::Contents> read(std::vector<sync::Extent> extents) override;
  Future<sync::Chunks> chunks(const sync::ChunkQuery& query) override;
  Future<Done> admit(const sync::Step& first) override;
  Future<Done> flush(std::vector<RelPath> paths) override;

 private:
  class Inbox;
  struct Survey;

  Future<Survey> start_survey();
  Status check(const Survey& survey);
  Error replace_root();
  Result<std::shared_ptr<Inbox>> inbox() const;
  template <class Request>
  Future<typename Request::Reply> ask(const Request& request);
  template <class Request>
  void tell(const Request& request);
  template <class Request>
  Status send_for_report(const Request& request, SendOptions options, bool awaited);

  Link& link_;
  const std::string sandbox_id_;
  const sync::Lineage host_lineage_;
  std::function<void()> wake_;  // null unless it mirrors
  std::atomic<bool> dirty_ = false;

  uint64_t connection_ = 0;
  FileId root_;
  bool caught_up_ = false;
  Permit mid_file_;  // keeps a channel that rests now and then open until a file is through
  Permit waiting_;   // so that the replies to one pipelined run count as one round trip

  mutable std::mutex mutex_;      // guards inbox_, which the Link's thread looks up
  std::shared_ptr<Inbox> inbox_;  // of the open session
};

}  // namespace hermitfs
