#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "sync/folder_location.h"
#include "sync/peer.h"
#include "wire/link.h"

namespace hermitfs {

// The sandbox's side of a sync, over a Link. It checks and bounds all that the agent sends. An
// agent has one session, so a Link has one of these at a time.
class SyncPeer final : public sync::Peer {
 public:
  // A root that overlaps `host_folder` is refused. It may be empty, for none.
  SyncPeer(Link& link, std::string sandbox_id, const std::string& host_folder);
  ~SyncPeer() override;

  // For mirror mode, before the Link is opened; close the Link before destroying this. The agent
  // then tells of its changes, and a root that is gone is made anew. `wake` runs on the Link's
  // thread whenever there may be something to do.
  void mirror(std::function<void()> wake);

  // Likewise for remote mode's history, at any time. A root that is gone is an error.
  void follow(std::function<void()> wake);

  // Fails if the root of the latest session overlaps that folder of the host.
  Status check_apart(const std::string& folder) const;
  // Whether snapshot() would succeed.
  bool takes_snapshots() const { return is_open() && is_requested_; }
  // From any thread: returns once the exact snapshots so far are taken, or lost.
  Status await_snapshots();

  Result<Root> connect() override;
  Result<Opening> open(const RuleSet& rules, const sync::BucketSums& assumed) override;
  Status stage(std::vector<sync::Delta> deltas) override;
  Status publish_stage() override;
  void caught_up() override;
  void close() override;
  bool is_open() const override;
  bool is_busy() const override;
  bool is_dirty() const override { return dirty_; }
  // Of the latest session.
  uint64_t connection() const { return connection_; }
  // From any thread: the sandbox's folders that had no watch at its latest scan.
  uint64_t unwatched() const;

  Status scan(sync::ScanMode scan_mode, std::vector<RelPath> rehash) override;
  Status snapshot(const Snapshot& wanted) override;
  void release_snapshots(uint64_t number) override;
  Status apply(std::vector<sync::Delta> deltas) override;
  Result<std::optional<sync::Report>> next_report() override;
  Future<sync::ExtentData> read(std::vector<sync::Extent> extents) override;
  Future<sync::Chunks> chunks(const sync::ChunkQuery& query) override;
  Future<Done> precheck(const sync::Delta& first) override;
  Future<Done> flush(std::vector<RelPath> paths) override;

 private:
  class Inbox;
  struct Probe;

  Future<Probe> start_probe();
  Status check(const Probe& probe);
  Error replace_root();
  Result<std::shared_ptr<Inbox>> inbox() const;
  template <class Request>
  Future<typename Request::Reply> ask(const Request& request);
  template <class Request>
  Status send_for_report(const Request& request, SendOptions options, bool awaited,
                         Permit until_reply = nullptr);

  Link& link_;
  const std::string sandbox_id_;
  const sync::FolderLocation host_location_;
  std::function<void()> wake_;
  bool mirrors_ = false;
  std::atomic<bool> dirty_ = false;

  std::atomic<uint64_t> connection_ = 0;
  std::atomic<bool> is_requested_ = false;  // the session has been asked for
  FileId root_;
  sync::FolderLocation root_location_;
  bool caught_up_ = false;
  Permit mid_file_;  // keeps the link from resting in the middle of a file
  Permit waiting_;   // so that the replies to one pipelined run count as one round trip

  mutable Mutex mutex_;
  std::shared_ptr<Inbox> inbox_ GUARDED_BY(mutex_);  // of the open session
};

}  // namespace hermitfs
