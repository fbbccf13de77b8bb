#pragma once

#include <memory>

#include "remotefs/prefetcher.h"
#include "tree/tree.h"

namespace hermitfs {

// An open file in the sandbox. Reads come from the caches where they can. A change is sent at once
// and laid over the inode table as if it had succeeded; a failure is kept for a later call.
class RemoteFile final : public File {
 public:
  RemoteFile(RemoteState& state, Prefetcher& prefetcher) : state_(state), prefetcher_(prefetcher) {}
  RemoteFile(const RemoteFile&) = delete;
  RemoteFile& operator=(const RemoteFile&) = delete;
  ~RemoteFile() override;

  // To write, it waits for the sandbox only for an exclusive create, where permission is in doubt,
  // or to change in place a file that may be about to be replaced.
  Status open(const RelPath& path, const OpenOptions& options);

  Result<Attr> stat() override;
  Result<std::string> read(uint64_t offset, size_t size) override;
  Status write(uint64_t offset, std::string_view data) override { return send_data(offset, data); }
  Status append(std::string_view data) override { return send_data(std::nullopt, data); }
  Result<Attr> change(const AttrChange& change) override;
  Result<Xattrs> xattrs() override;
  Status allocate(int mode, uint64_t offset, uint64_t length) override;
  Result<uint64_t> seek(uint64_t offset, int whence) override;
  Status flush() override;
  Status sync() override;

 private:
  // How this handle's changes have fared. Replies may outlive the handle.
  struct Outcome {
    uint64_t sent = 0;
    uint64_t answered = 0;
    uint64_t last_undeferred = 0;  // by count; a close waits for no later one
    bool awaited = false;  // the call that made the change gets its failure, so nothing is lost
    // Once a change is lost every close fails, since any of them may be a forked child's, which
    // nobody checks. The next write and the next fsync fail once each.
    std::optional<Error> for_close;
    std::optional<Error> for_write;
    std::optional<Error> for_sync;
    bool reported = false;  // a write or an fsync has failed, as it would on a local disk

    std::optional<Error> report(std::optional<Error>& failure);
    Error root_cause(const Error& error, const OpenHandle& handle) const;
  };
  struct PendingChange;

  const Attr& attr() const REQUIRES(state_.mutex) { return state_.inodes.current(file_->id); }
  msg::Handle announce() REQUIRES(state_.mutex) { return state_.files.announce(*file_, *handle_); }

  // remote_file.cpp: opening and changing.
  Status open_to_read(Lock& lock, const RelPath& path, const Attr& found) REQUIRES(state_.mutex);
  Status open_to_write(Lock& lock, const RelPath& path, const Attr& found,
                       const OpenOptions& options) REQUIRES(state_.mutex);
  // For reading whichever file has that name when the request arrives.
  Status open_latest(Lock& lock, const RelPath& path, bool held) REQUIRES(state_.mutex);
  Status create(Lock& lock, const RelPath& path, const OpenOptions& options, bool must_wait)
      REQUIRES(state_.mutex);
  // With write-behind. False if the open cannot be deferred.
  Result<bool> open_ahead(Lock& lock, const RelPath& path, const OpenOptions& options)
      REQUIRES(state_.mutex);
  Attr absent_file(uint32_t mode) REQUIRES(state_.mutex);
  void attach(const RelPath& path, const Attr& found, const OpenHandle& handle)
      REQUIRES(state_.mutex);
  void detach() REQUIRES(state_.mutex);
  template <class Request>
  PendingChange describe(const Request& request, const std::shared_ptr<Outcome>& outcome)
      REQUIRES(state_.mutex);
  void count_change(Outcome& outcome) REQUIRES(state_.mutex);
  template <class Request>
  bool defer(const Request& request, Permit credit) REQUIRES(state_.mutex);
  // For a request without its handle. False once it may be sent in the ordinary way instead.
  Result<bool> defer_or_settle(Lock& lock, const msg::FileOp& request) REQUIRES(state_.mutex);
  template <class Request>
  Status send_change(Request request, const std::shared_ptr<Outcome>& outcome,
                     Permit credit = nullptr) REQUIRES(state_.mutex);
  Status send_data(std::optional<uint64_t> offset, std::string_view data);
  void apply_optimistically(const AttrChange& change) REQUIRES(state_.mutex);
  Status change_and_wait(Lock& lock, const msg::FileOp& request) REQUIRES(state_.mutex);
  Status await_open(Lock& lock) REQUIRES(state_.mutex);
  Status await_changes(Lock& lock, const Outcome& outcome) REQUIRES(state_.mutex);

  // remote_file_read.cpp.
  Result<bool> refresh(Lock& lock) REQUIRES(state_.mutex);
  Status refresh_by_handle(Lock& lock) REQUIRES(state_.mutex);
  bool restore_backup() REQUIRES(state_.mutex);
  bool is_whole_on_disk(Lock& lock) REQUIRES(state_.mutex);
  Result<std::string> read_range(Lock& lock, uint64_t offset, size_t size) REQUIRES(state_.mutex);
  // False if the file ends before `size` bytes were added to `data`.
  Result<bool> read_block(Lock& lock, uint64_t offset, size_t size, std::string& data)
      REQUIRES(state_.mutex);
  void load_from_disk(Lock& lock, uint64_t index) REQUIRES(state_.mutex);
  Status fetch(uint64_t index, Permit credit, std::function<void(Result<msg::Block>)> done)
      REQUIRES(state_.mutex);
  // Unless the caches have it. `outcome` is empty until the answer.
  Status fetch_last_block(Lock& lock, const std::shared_ptr<std::optional<Status>>& outcome)
      REQUIRES(state_.mutex);
  void read_ahead(Lock& lock, uint64_t offset, size_t size) REQUIRES(state_.mutex);

  RemoteState& state_;
  Prefetcher& prefetcher_;
  // These three change only in open(). What they point to is guarded by the state's mutex.
  std::shared_ptr<OpenFile> file_;
  std::shared_ptr<OpenHandle> handle_;
  std::shared_ptr<Outcome> outcome_;
  uint64_t restarts_known_ GUARDED_BY(state_.mutex) = 0;  // see WriteTracker::report_restart()
  bool from_scratch_ GUARDED_BY(state_.mutex) = false;    // made or emptied only to be written: `>`
  bool defers_ GUARDED_BY(state_.mutex) = false;          // its open was deferred
  bool whole_on_disk_ GUARDED_BY(state_.mutex) = false;
  uint64_t run_start_ GUARDED_BY(state_.mutex) = 0;  // of the sequential reads so far
  uint64_t run_end_ GUARDED_BY(state_.mutex) = 0;
  uint64_t next_ahead_ GUARDED_BY(state_.mutex) = 0;
};

}  // namespace hermitfs
