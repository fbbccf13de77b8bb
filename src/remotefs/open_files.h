#pragma once

#include <memory>
#include <vector>

#include "remotefs/block_cache.h"
#include "remotefs/file_client.h"
#include "remotefs/inode_table.h"
#include "wire/file_messages.h"

namespace hermitfs {

// One open(2) of a file.
struct OpenHandle {
  uint64_t number = 0;
  int access = 0;
  bool announced = false;          // an agent may have it open
  uint64_t held_on = 0;            // the connection whose agent was last told to hold it open
  bool may_be_too_late = false;    // the agent has not answered that it could
  bool caught_by_restart = false;  // the sandbox restarted while its file had unflushed writes
  // The sandbox's path and id of the file that it really writes to. See msg::Open::by_name.
  std::optional<std::pair<RelPath, FileId>> redirected;
};

// What the handles of one file share. Its attributes are in the InodeTable.
struct OpenFile {
  FileId id;
  Clock::time_point checked;
  std::optional<RelPath> path;
  std::vector<std::shared_ptr<OpenHandle>> handles;
  // Its changes, counted. The agent answers them in order.
  uint64_t sent = 0;
  uint64_t answered = 0;
  uint64_t last_write = 0;
  // Of those, the unanswered ones that are deferred: how many, the latest one's serial, and the
  // name that they leave the file with.
  uint64_t deferred = 0;
  uint64_t last_deferred = 0;
  std::optional<RelPath> foreseen_path;
  bool may_change_id = false;  // it is being created, and nobody has seen its provisional id
  // Someone else changed it while our changes were pending, so their outcome cannot be predicted.
  bool conflicted = false;
  // A small file as it was before it last changed under a handle that the agent did not hold. The
  // file may be gone before the agent can open it.
  std::optional<std::pair<Attr, std::string>> backup;
  Permit connection;  // held once it is unlinked, since it would not survive a reconnect

  uint64_t unanswered() const { return sent - answered; }
  // Where a request that is sent now will find it.
  const std::optional<RelPath>& name() const { return deferred > 0 ? foreseen_path : path; }
};

// The files that are open through the mount, or still have unanswered changes. The agent opens one
// only when a request first names its handle. Not thread-safe.
class OpenFiles {
 public:
  OpenFiles(Link& link, FileClient& client, InodeTable& inodes, BlockCache& blocks)
      : link_(link), client_(client), inodes_(inodes), blocks_(blocks) {}

  std::shared_ptr<OpenFile> find(const FileId& id) const;
  // Finds or adds the file.
  std::shared_ptr<OpenFile> open(const Attr& attr);
  // Forgets the file if it has neither handles nor unanswered changes left.
  void retire(const OpenFile& file);
  // The sandbox has opened or created the file, and knows it as `sandbox_id`.
  void bind(const std::shared_ptr<OpenFile>& file, const FileId& sandbox_id);
  void renamed(const RelPath& from, const RelPath& to, bool exchange);

  OpenHandle new_handle(int access) { return {++last_handle_, access}; }
  // Describes `handle` for a request, which makes the agent open it.
  msg::Handle announce(const OpenFile& file, OpenHandle& handle) const;
  // These two have the agent open the file now, before it loses its name.
  void hold_open(const OpenFile& file);
  void hold_open(const RelPath& path);
  void release(const OpenHandle& handle);

  // Before the file's cached content is dropped, which may be all that a handle has of it.
  void back_up(OpenFile& file);
  // For a file that the sandbox no longer has: goes back to the backup, if there is one.
  bool restore_backup(OpenFile& file);

 private:
  void erase(FileId id);

  Link& link_;
  FileClient& client_;
  InodeTable& inodes_;
  BlockCache& blocks_;
  std::unordered_map<FileId, std::shared_ptr<OpenFile>> files_;
  uint64_t last_handle_ = 0;
};

}  // namespace hermitfs
