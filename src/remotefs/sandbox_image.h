#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

#include "remotefs/content_cache.h"
#include "remotefs/disk_cache.h"
#include "remotefs/listing_cache.h"
#include "remotefs/write_tracker.h"
#include "wire/file_messages.h"
#include "wire/link.h"

namespace hermitfs {

// One open(2) of a file.
struct OpenHandle {
  uint64_t number = 0;
  int access = 0;
  bool announced = false;          // an agent may hold it
  uint64_t held_on = 0;            // the connection whose agent was last told to
  bool caught_by_restart = false;  // the sandbox restarted while its file had unflushed writes
  // The sandbox's name and id for the file that it writes to, if that is another than was opened.
  // See msg::Open::by_name.
  std::optional<std::pair<RelPath, FileId>> diverted;
};

// What the handles of one file share.
struct OpenFile {
  Attr attr;    // with the unanswered changes applied
  Attr latest;  // the agent's last word
  Clock::time_point checked;
  std::optional<RelPath> path;
  std::vector<std::shared_ptr<OpenHandle>> handles;
  // Its changes, counted. The agent answers them in order.
  uint64_t sent = 0;
  uint64_t answered = 0;
  uint64_t last_write = 0;
  bool unshown = false;  // it is being created, and nobody has seen its provisional id
  // Someone else changed it while our changes were under way, so their outcome cannot be foreseen.
  bool contested = false;
  // What a small file was when it last changed under a handle that the agent did not hold. It may
  // be gone before the agent can open it.
  std::optional<std::pair<Attr, std::string>> earlier;
  Permit hold;  // once unlinked, since it would not survive a reconnect

  uint64_t unanswered() const { return sent - answered; }
};

// For a caller that gave up on a change under way. EINTR would say that nothing happened.
inline Error half_done(const Error& error) { return {EIO, error.message}; }

// The host's picture of the sandbox's workspace. All that the agent says is applied here, on the
// Link's thread and in order; what that changes is passed on to the observer.
//
// A file that was shown before the sandbox had made it keeps its provisional FileId. Everything
// here is keyed by the shown id.
//
// Every call wants `mutex` held. The Link may be called under it, but never waited for.
class SandboxImage {
 public:
  SandboxImage(Link& to_sandbox, const std::string& cache_folder);

  // What the agent says.
  Status apply(msg::Changes event);
  Status apply(msg::Listing page);
  // Of a request of our own. The kernel knows of them already, unless the caller had `given_up`.
  void apply(msg::Effects effects, bool given_up = false);
  void apply(const RelPath& path, const Result<Attr>& answer);
  // Returns the attributes as shown.
  Attr apply(Attr of_open_file);
  // Keeps the piece if it is of the file as callers now see it.
  void apply(const msg::Piece& piece, uint64_t index, bool fetched_ahead);
  void lose_agent();
  // For each connection: finds out what a restart of the sandbox has cost.
  void check_for_restart();

  // Listings are accepted only between these two.
  void begin_listing() { ++open_listings_; }
  void end_listing();

  // An entry as callers should see it.
  Attr view(const Attr& entry, bool watched) const;
  // Whether a call that began `since` may be given this entry of `folder`.
  bool is_fresh(const ListingCache::Folder& folder, const Attr& entry,
                Clock::time_point since) const;
  Attr root() const;
  // Such a folder's times are about to change, and the kernel would not be told.
  bool is_gaining_a_file(const RelPath& folder) const;

  FileId provisional_id() { return {kProvisionalDevice, ++last_provisional_, 0}; }
  // The sandbox knows this file as `real`.
  void adopt(const FileId& real, const std::shared_ptr<OpenFile>& file);
  Attr shown(Attr attr) const;
  // Nothing for a provisional id that is not adopted yet.
  std::optional<FileId> real_id(const FileId& shown) const;
  std::optional<DiskCache::Key> disk_key(const Attr& attr, uint64_t index) const;

  std::shared_ptr<OpenFile> find_open(const FileId& id) const;
  // For a request about `handle`, which makes the agent hold it.
  msg::Handle announce(const OpenFile& file, OpenHandle& handle) const;
  // Has the agent hold the file open, before it loses its name.
  void hold_open(const OpenFile& file);
  void release(const OpenHandle& handle);
  // For a file that the sandbox no longer has: goes back to its earlier content, if that was kept.
  bool fall_back(OpenFile& file);
  // Forgets an open file that has neither handles nor unanswered changes left.
  void retire(const OpenFile& file);
  // Drops the content here and in the kernel.
  void invalidate(const FileId& id);
  // Waits until the writes so far are answered, as only then are a file's times known.
  Status await_writes(std::unique_lock<std::mutex>& lock, const OpenFile& file);
  // As wait_until(), counted as a round trip.
  Status await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready);
  // Sends `request`, and waits for what `take(reply, given_up)` makes of the reply. That runs on
  // the Link's thread, with the lock held, even if the caller has given up by then and got EINTR.
  template <class Request, class Take>
  auto ask(std::unique_lock<std::mutex>& lock, const Request& request, Take take) {
    using Reply = Result<typename Request::Reply>;
    using Outcome = std::invoke_result_t<Take, Reply, bool>;
    const auto outcome = std::make_shared<std::optional<Outcome>>();
    Status status = link.send(request, [this, outcome, take](Reply reply) {
      const std::lock_guard held(mutex);
      *outcome = take(std::move(reply), outcome->has_value());
      changed.notify_all();
    });
    if (status) status = await(lock, [&] { return outcome->has_value(); });
    if (!status) *outcome = status.error();
    return Outcome(**outcome);
  }

  Link& link;
  DiskCache disk;  // has its own lock

  std::mutex mutex;
  std::condition_variable changed;
  TreeObserver* observer;  // never null
  ListingCache listings;
  ContentCache contents;
  WriteTracker writes;
  std::unordered_map<FileId, std::shared_ptr<OpenFile>> open_files;
  std::map<RelPath, std::shared_ptr<OpenFile>> being_created;
  std::set<std::pair<FileId, uint64_t>> pieces_asked;
  Space space;
  uint64_t last_handle = 0;

  static TreeObserver* nobody();

 private:
  static constexpr uint64_t kProvisionalDevice = UINT64_MAX;

  struct Linked {
    Attr attr;
    Clock::time_point checked;
  };

  void apply(msg::Change change, TreeObserver& told);
  void finish_listing(msg::Listing last_page);
  void compare(const RelPath& path, const Attr* old, const Attr* now, TreeObserver& told);
  // `unwatched`: it may have been written since we last knew, without our hearing of it.
  void learn(const Attr& attr, bool unwatched, TreeObserver& told);
  void keep_reachable(OpenFile& file);
  void forget_alias(const FileId& shown);
  void lose_watches();
  void keep_within_limit();

  Attr root_;
  // Files with several names, as last seen under any of them.
  std::unordered_map<FileId, Linked> linked_;
  std::unordered_map<FileId, FileId> shown_by_real_;
  std::unordered_map<FileId, FileId> real_by_shown_;
  uint64_t last_provisional_ = 0;

  int open_listings_ = 0;
  size_t listed_weight_ = 0;  // since a List was last answered
  RelPath incoming_folder_;
  ListingCache::Entries incoming_;
};

}  // namespace hermitfs
