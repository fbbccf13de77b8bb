#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/clock.h"
#include "base/rel_path.h"
#include "tree/attr.h"

namespace hermitfs {

// What the host knows of the sandbox's tree. Each inode holds the attributes that the agent last
// confirmed, and a folder maps names to inode numbers. Changes that the agent has yet to answer are
// laid over both. An inode lives while an entry or pin() refers to it. Not thread-safe.
class InodeTable {
 public:
  // A file's number is its id, so hard links share an inode. A folder is numbered by the table,
  // since a bind mount or a lying agent can show one id in two places.
  using Number = FileId;

  struct Folder {
    std::map<std::string, Number, std::less<>> entries;
    bool listed = false;   // if not, `entries` has only some subfolders
    bool watched = false;  // the agent reports every change to the entries
    Clock::time_point checked;
    bool listened = false;  // the agent was asked to watch it, without a listing
  };

  explicit InodeTable(const Attr& root, TimeSource now = Clock::now);

  // False for nearly all that is no folder. It is much cheaper than a look at the inode.
  static bool may_be_folder(const Number& number) { return number.device == kTableDevice; }
  std::optional<Number> resolve(const RelPath& path) const;
  // Null unless the folder is listed. Like the next two, it is valid until the next change.
  const Folder* listing(const RelPath& path) const;
  // Null if there is no such inode.
  const Attr* confirmed(const Number& number) const;
  // With the pending changes.
  const Attr& current(const Number& number) const;
  // `confirmed` as callers should see it, if found in a folder that is or is not `watched`.
  Attr view(const Attr& confirmed, bool watched) const;
  // Roughly the bytes of memory in use.
  size_t weight() const { return weight_; }

  // Sets or removes an entry, and returns the attributes that it had. If a file's inode is here
  // already, only update() changes it.
  std::optional<Attr> set_entry(const Number& folder, std::string_view name,
                                const std::optional<Attr>& attr);
  // Confirms a file's attributes, if its inode is here.
  void update(const Attr& attr);
  // Whether the agent reports a write to a hard-linked file under any of its names.
  void set_links_watched(const FileId& id, bool watched);
  // The file may have changed, and is checked before its next use.
  void lose_links_watch(const FileId& id);
  // Returns the old attributes.
  Attr update_root(const Attr& attr);
  void mark_listed(const Number& folder, bool watched);
  // Marks a folder as `listened` until its watch is lost. False if it was, or there is none.
  bool start_listening(const RelPath& path);
  void forget_listing(const RelPath& path);
  // Moves the folder at `from` with all that is known below it. No effect on anything else.
  void move_folder(const RelPath& from, const RelPath& to);

  // Whether something unwatched that was `checked` then may answer a call that began `since`.
  bool is_recent(Clock::time_point checked, Clock::time_point since) const;
  bool is_fresh(const Folder& folder, Clock::time_point since) const;
  bool is_fresh(const Folder& folder, const Number& entry, Clock::time_point since) const;
  // These three make listings due for a check. Only unwatched ones stop being fresh.
  void expire_all() { expired_at_ = now_(); }
  void expire(const RelPath& path);
  void expire_subtree(const RelPath& path, bool lose_watches);

  // Keeps a file's inode while it is open. If it is not here yet, it starts with `attr`.
  void pin(const Attr& attr) { acquire(attr.id, attr); }
  void unpin(const FileId& id) { release(id); }
  // The overlay for a pinned file's attributes. It starts as a copy of the confirmed ones.
  Attr& pending(const FileId& id);
  void drop_pending(const FileId& id) { pending_.erase(id); }
  // The overlay for names: pinned files whose creation is unanswered.
  void add_pending_name(const RelPath& path, const FileId& id) { pending_names_[path] = id; }
  void drop_pending_name(const RelPath& path, const FileId& id);
  const std::map<RelPath, FileId>& pending_names() const { return pending_names_; }

  // A file that is shown before the sandbox has made it gets a provisional id, and keeps it so that
  // its inode number never changes. The host keys everything by that id.
  FileId provisional_id() { return {kProvisionalDevice, ++last_number_}; }
  void add_alias(const FileId& id, const FileId& sandbox_id);
  void forget_alias(const FileId& id);
  // Nothing for a provisional id that has no alias yet.
  std::optional<FileId> sandbox_id(const FileId& id) const;
  // Makes attributes from the agent safe to use, and gives them the host's id.
  Attr from_agent(Attr attr) const;

 private:
  static constexpr uint64_t kProvisionalDevice = UINT64_MAX;
  static constexpr uint64_t kTableDevice = UINT64_MAX - 1;  // of the numbers that the table gives
  static constexpr Number kRoot{kTableDevice, 0};

  struct Inode {
    Attr attr;
    Clock::time_point checked;
    uint32_t references = 0;
    bool links_watched = false;
  };

  void acquire(const Number& number, const Attr& attr);
  void release(const Number& number);
  void store(Inode& inode, const Attr& attr);
  // Sets or removes an entry. The references to both numbers are the caller's to count.
  std::optional<Number> swap_entry(const Number& folder, std::string_view name,
                                   const std::optional<Number>& number);

  const TimeSource now_;
  std::unordered_map<Number, Inode> inodes_;
  std::unordered_map<Number, Folder> folders_;
  std::unordered_map<FileId, Attr> pending_;
  std::map<RelPath, FileId> pending_names_;
  std::unordered_map<FileId, FileId> host_ids_;     // by the sandbox's
  std::unordered_map<FileId, FileId> sandbox_ids_;  // by the host's
  uint64_t last_number_ = 0;
  size_t weight_ = 0;
  Clock::time_point expired_at_;
};

}  // namespace hermitfs
