#pragma once

#include <memory>

#include "remotefs/prefetcher.h"
#include "tree/tree.h"

namespace hermitfs {

// An open file in the sandbox. Reads come from the caches where they can. Changes are sent at once
// and applied to the image as if they had succeeded; a failure is kept for a later call.
class RemoteFile final : public File {
 public:
  using Lock = Lister::Lock;

  // To write, it waits for the sandbox only for an exclusive create, where permission is in doubt,
  // or to change in place a file that may be about to be replaced.
  static Result<std::unique_ptr<File>> open(SandboxImage& image, Lister& lister,
                                            Prefetcher& prefetcher, const RelPath& path,
                                            const OpenOptions& options);

  RemoteFile(SandboxImage& image, Lister& lister, Prefetcher& prefetcher)
      : image_(image), lister_(lister), prefetcher_(prefetcher) {}
  RemoteFile(const RemoteFile&) = delete;
  RemoteFile& operator=(const RemoteFile&) = delete;
  ~RemoteFile() override;

  Result<Attr> stat() override;
  Result<std::string> read(uint64_t offset, size_t size) override;
  Status write(uint64_t offset, std::string_view data) override;
  Status append(std::string_view data) override;
  Result<Attr> change(const AttrChange& change) override;
  Status allocate(int mode, uint64_t offset, uint64_t length) override;
  Result<uint64_t> seek(uint64_t offset, int whence) override;
  Status flush() override;
  Status sync() override;

 private:
  // How this handle's changes have fared. Replies may outlive the handle.
  struct Outcome {
    uint64_t sent = 0;
    uint64_t answered = 0;
    bool awaited = false;  // the call that made the change gets its failure, so nothing is lost
    // Once a change is lost every close fails, since any of them may be a forked child's, which
    // nobody checks. The next write and the next fsync fail once each.
    std::optional<Error> for_close;
    std::optional<Error> for_write;
    std::optional<Error> for_sync;
    bool reported = false;  // a write or an fsync has failed, as it would on a local disk
  };

  // remote_file.cpp: opening and changing.
  Status open_path(Lock& lock, const RelPath& path, const OpenOptions& options);
  Status open_to_read(Lock& lock, const RelPath& path, const Attr& attr);
  Status open_to_write(Lock& lock, const RelPath& path, const Attr& attr,
                       const OpenOptions& options);
  bool is_restless(const Attr& attr) const;
  Status await_open(Lock& lock);
  // For reading whichever file has that name when the request arrives.
  Status open_latest(Lock& lock, const RelPath& path, bool held);
  Status create(Lock& lock, const RelPath& path, const OpenOptions& options, bool must_wait);
  void attach(const RelPath& path, const Attr& attr, int flags);
  void attach(const RelPath& path, const Attr& attr, const OpenHandle& handle);
  void detach();
  template <class Request>
  Status send_change(const Request& request, Permit credit = nullptr);
  // What a change's answer needs, since the RemoteFile may be gone by then.
  struct Sent {
    std::shared_ptr<OpenFile> file;
    std::shared_ptr<OpenHandle> handle;
    std::shared_ptr<Outcome> outcome;
    std::optional<RelPath> path;
    bool opens = false;
    bool creates = false;
    bool empties = false;
    bool changes_content = false;
    bool overwrites = false;
    // For data that is not all zeros: how far before its end the last other byte lies, from 1.
    std::optional<uint64_t> nonzero_from_end;
    std::optional<uint64_t> end;  // of a write, as opposed to an append
  };
  static Error root_cause(const Error& error, const Outcome& outcome, const OpenHandle& handle);
  static void take_answer(SandboxImage& image, const Sent& sent, Result<msg::Effects> effects);
  static void track(SandboxImage& image, const Sent& sent, const Result<msg::Effects>& effects);
  Status send_data(std::optional<uint64_t> offset, std::string_view data);
  void apply_optimistically(const AttrChange& change);
  Status change_and_wait(Lock& lock, const msg::Modify& request);
  Status settle(Lock& lock);
  std::optional<Error> report(std::optional<Error>& failure);

  // remote_file_read.cpp.
  Result<bool> refresh(Lock& lock);
  bool is_whole_on_disk(Lock& lock);
  Status refresh_by_handle(Lock& lock);
  Result<std::string> read_range(Lock& lock, uint64_t offset, size_t size);
  // False if the file ends before `size` bytes were added to `data`.
  Result<bool> read_piece(Lock& lock, uint64_t offset, size_t size, std::string& data);
  void load_from_disk(Lock& lock, uint64_t index);
  Status ask_for(uint64_t index, Permit credit, std::function<void(Result<msg::Piece>)> done);
  void read_ahead(Lock& lock, uint64_t offset, size_t size);

  SandboxImage& image_;
  Lister& lister_;
  Prefetcher& prefetcher_;
  // All guarded by the image's lock.
  std::shared_ptr<OpenFile> file_;
  std::shared_ptr<OpenHandle> handle_;
  std::shared_ptr<Outcome> outcome_ = std::make_shared<Outcome>();
  uint64_t restarts_known_ = 0;  // see WriteTracker::report_restart()
  bool from_scratch_ = false;    // it made or emptied the file, only to write it, as `>` does
  bool whole_on_disk_ = false;
  uint64_t run_start_ = 0;  // of the sequential reads so far
  uint64_t run_end_ = 0;
  uint64_t next_ahead_ = 0;
};

}  // namespace hermitfs
