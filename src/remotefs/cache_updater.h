#pragma once

#include "remotefs/disk_cache.h"
#include "remotefs/open_files.h"
#include "remotefs/write_tracker.h"

namespace hermitfs {

// Applies what the agent says to the caches, in the order of arrival, and tells the observer what
// that changed. Not thread-safe.
class CacheUpdater {
 public:
  CacheUpdater(Link& link, InodeTable& inodes, BlockCache& blocks, DiskCache& disk,
               OpenFiles& files, WriteTracker& writes);

  // Null for none.
  void observe(TreeObserver* observer);
  TreeObserver& observer() const { return *observer_; }
  // Null for none.
  void report_to(EventSink* sink) { sink_ = sink; }
  EventSink* sink() const { return sink_; }
  // How often all watches were lost.
  uint64_t watch_losses() const { return watch_losses_; }
  const Space& space() const { return space_; }

  Status apply(msg::Changes event);
  Status apply(const msg::FolderMoved& event);
  Status apply(msg::Listing page);
  Status apply(const msg::Events& page);
  // Of a request of our own. The kernel knows of them already, unless the call was `abandoned`.
  void apply(msg::Effects effects, bool abandoned = false);
  // The rest of a rename, once InodeTable::move_folder() has had its turn.
  void apply_rename(const RelPath& from, const RelPath& to, bool exchange, bool tell_observer);
  void apply_stat(const RelPath& path, const Result<Attr>& answer);
  // Returns the attributes with the host's id.
  Attr apply_fstat(const Attr& answer);
  // Caches the block if it is of the file as callers now see it.
  void apply_block(const msg::Block& block, uint64_t index);
  void lose_connection();
  // Drops a file's content here and in the kernel.
  void invalidate(const FileId& id);

  // Pages of listings are accepted only between these two.
  void begin_listing() { ++open_listings_; }
  void end_listing();

 private:
  // `own`: the kernel made the change itself. `on_request`: the answer to a request about this very
  // path, which adds a folder even to a parent that is not listed.
  void apply_change(msg::Change change, bool own, bool on_request = false);
  void finish_listing(msg::Listing last_page);
  std::optional<Attr> set_entry(const InodeTable::Number& folder, const RelPath& path,
                                const std::optional<Attr>& now, bool own);
  // `unwatched`: the file may have been written without any report.
  void update_file(const Attr& attr, bool unwatched);
  void lose_watches();
  void keep_within_limit();

  Link& link_;
  InodeTable& inodes_;
  BlockCache& blocks_;
  DiskCache& disk_;
  OpenFiles& files_;
  WriteTracker& writes_;
  TreeObserver* observer_ = nullptr;
  EventSink* sink_ = nullptr;
  uint64_t watch_losses_ = 0;
  Space space_;

  int open_listings_ = 0;
  size_t listed_weight_ = 0;  // since a List was last answered
  RelPath incoming_folder_;
  std::map<std::string, Attr> incoming_;
};

}  // namespace hermitfs
