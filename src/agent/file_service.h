#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "agent/agent.h"
#include "agent/change_feed.h"
#include "base/io.h"
#include "base/worker.h"
#include "wire/file_messages.h"

namespace hermitfs {

// The sandbox's side of RemoteTree. Until its first request it watches and sends nothing.
class FileService final : public Service {
 public:
  explicit FileService(Agent& agent);

  void root_changed() override;
  void report_changes(const std::function<void()>& done) override;

 private:
  template <class Request>
  using Member = Result<typename Request::Reply> (FileService::*)(const Request&);
  // The handler that starts up if need be, reports what others did, and then calls `member`.
  template <class Request>
  Server::Handler<Request> in_order(Member<Request> member);
  Status catch_up();

  Result<Done> list(const msg::List& request);
  Result<Attr> stat(const msg::Stat& request);
  Result<Attr> stat_handle(const msg::StatHandle& request);
  Result<msg::Block> read(const msg::Read& request);
  Result<uint64_t> seek(const msg::Seek& request);
  Result<std::vector<msg::Block>> fetch(const msg::Prefetch& request);
  Result<msg::Effects> open(const msg::Open& request);
  Result<msg::Effects> file_op(const msg::FileOp& request);
  Result<msg::Effects> path_op(const msg::PathOp& request);
  Result<Done> release(const msg::Release& request);
  void fsync(const msg::Fsync& request, const Server::Respond<Done>& respond);

  // For requests that an earlier agent applied, or was killed in.
  template <class Request>
  Result<msg::Effects> reopen(const Request& request);
  Journal::Trace trace_of(const msg::PathOp& request);
  Journal::Trace trace_of_making(const RelPath& path);

  Result<std::shared_ptr<File>> file_of(const msg::Handle& handle);
  Status apply(const msg::PathOp& request);
  Result<bool> has_survived(const RelPath& path, const msg::Unflushed& written);
  Result<msg::Effects> redirected_effects(File& file);
  Worker& fsync_worker();

  Agent& agent_;
  std::shared_ptr<PinnedTree> tree_;
  std::optional<ChangeFeed> feed_;
  // A failed Open stays until its Release, so that the writes behind it fail alike.
  std::map<uint64_t, Result<std::shared_ptr<File>>> handles_;
  std::set<uint64_t> redirected_;  // the handles for which Open::by_name took effect
  const Result<std::string> boot_id_ = read_boot_id();
  std::array<Worker, 4> fsync_workers_;  // several, so that a large file's fsync holds up no other
};

}  // namespace hermitfs
