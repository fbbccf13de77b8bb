#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/worker.h"
#include "remotefs/change_journal.h"
#include "remotefs/remote_state.h"

namespace hermitfs {

// Whether programs take turns by making and removing a file of this name, or tell from it whether
// a database is whole.
bool is_lock_name(std::string_view name);

// Write-behind. A change whose success can be foreseen is *deferred*: stored in the journal, sent,
// laid over the caches, and acknowledged before the sandbox has answered. While a change that the
// sandbox refused is kept, no other is deferred.
class WriteBehind {
 public:
  // The host could not keep a larger file if a change to it were refused, and the rest of one
  // would gain little from being written to the disk twice.
  static constexpr uint64_t kLargestFile = 4 << 20;

  struct Options {
    bool defers = false;        // if not, it only sees to what an earlier mount has left
    std::string copies_folder;  // see copy_refused()
  };
  struct Refusal {
    RelPath path;
    std::string reason;
  };
  struct Report {
    size_t outstanding = 0;
    std::vector<Refusal> refused;  // one for each path; the causes come before what they stopped
    std::string copies_folder;     // empty if there is no copy
    std::string problem;           // of the host's disk
  };

  // Sends what the journal has outstanding. `tree` is the one that `state` belongs to.
  WriteBehind(RemoteState& state, Tree& tree, ChangeJournal journal, Options options);

  // These take the state's lock. Only the first never waits.
  Report report();
  // Returns once all changes so far are answered, and the refused ones are copied.
  Status drain();
  // True once for each run of refusals.
  bool take_new_refusals();
  Status retry_refused();
  // Returns where their copies stay; empty if there are none.
  Result<std::string> discard_refused();
  // At the end of the mount: drains, and leaves on the disk only what the sandbox lacks.
  void finish();

  // The rest is for the tree and its files, which hold the state's lock.

  // A name, as it will be once all that is deferred has been made.
  struct Place {
    RelPath path;
    Attr folder;
    std::optional<Attr> entry;
  };
  using Answer = std::function<void(Result<msg::Effects>)>;

  // Whether changes can be deferred at all just now.
  bool is_ready() const;
  // Waits for room in the window, and for the listings that survey() needs for `paths`.
  Result<Permit> prepare(Lock& lock, size_t bytes, const std::vector<RelPath>& paths = {});
  // Nothing if the outcome of a change to that name cannot be foreseen.
  std::optional<Place> survey(const RelPath& path) const;
  bool can_foresee(const OpenFile& file) const;
  // For an `open` or a `file_op`. False, with nothing sent, if the journal cannot take it.
  bool defer(msg::Deferred change, const std::shared_ptr<OpenFile>& file, Permit credit,
             Answer answer);
  // False if the change has to wait for its answer.
  Result<bool> defer(Lock& lock, msg::PathOp request);

  // A change that is not deferred must not build on one that may yet be refused. These wait for
  // the answers that bear on it, and fail if it would build on a refused one after all.
  // `vacates`: it only removes what is at `path`, or moves that away.
  Status settle(Lock& lock, const RelPath& path, bool vacates = false);
  Status settle(Lock& lock, const OpenFile& file);
  Status settle(Lock& lock, const msg::PathOp& request);
  // After an fsync, whose answer has followed those of all earlier changes.
  Status check_fsync(const FileId& id, const std::optional<RelPath>& folder = {});
  // Before the event is applied.
  void note(const msg::Changes& event);

 private:
  using Finish = std::function<void(msg::DeferredOutcome)>;

  // In place of REQUIRES, which clang cannot match for callers that come through RemoteState.
  void assume_locked() const THREAD_ANNOTATION(assert_capability(state_.mutex)) {}

  // write_behind.cpp: sending, answers and barriers.
  bool store(msg::Deferred& change) REQUIRES(state_.mutex);
  void send(msg::Deferred change, Permit credit, Finish finish) REQUIRES(state_.mutex);
  void send_outstanding() REQUIRES(state_.mutex);
  void on_answer(uint64_t serial, msg::DeferredOutcome outcome, const Finish& finish)
      REQUIRES(state_.mutex);
  void follow(OpenFile& file, uint64_t serial) REQUIRES(state_.mutex);
  void before_answer(OpenFile& file, const msg::DeferredOutcome& outcome) REQUIRES(state_.mutex);
  Status await(Lock& lock, uint64_t serial) REQUIRES(state_.mutex);
  Status await_all(Lock& lock) REQUIRES(state_.mutex);
  void keep_refused() REQUIRES(state_.mutex);
  void forget_refusals() REQUIRES(state_.mutex);

  // write_behind_foresight.cpp: which changes are deferred, and what they will do.
  bool is_quiet(const RelPath& folder) const REQUIRES(state_.mutex);
  bool is_empty(const RelPath& folder) const REQUIRES(state_.mutex);
  bool will_succeed(const msg::PathOp& request, const Place& to,
                    const std::optional<Place>& from) const REQUIRES(state_.mutex);
  msg::Expected expect(const Attr& file) const REQUIRES(state_.mutex);
  msg::Expected expect(const Place& place) const REQUIRES(state_.mutex);
  void add_needs(const RelPath& path, msg::Deferred& change) const REQUIRES(state_.mutex);
  void set_name(const Place& place, const std::optional<Attr>& attr, uint64_t serial)
      REQUIRES(state_.mutex);
  void foresee(const msg::PathOp& request, const Place& to, const std::optional<Place>& from,
               uint64_t serial) REQUIRES(state_.mutex);
  Attr foresee_new_entry(const msg::PathOp& request, const Attr& folder) REQUIRES(state_.mutex);
  // `entry` is what the change has made, or found at its path.
  void finish_path_op(const msg::PathOp& request,
                      const std::vector<std::shared_ptr<OpenFile>>& files,
                      const std::optional<Attr>& entry, msg::DeferredOutcome outcome)
      REQUIRES(state_.mutex);

  RemoteState& state_;
  Tree& tree_;
  const Options options_;
  ChangeJournal journal_ GUARDED_BY(state_.mutex);
  std::string problem_ GUARDED_BY(state_.mutex);
  std::set<uint64_t> unanswered_ GUARDED_BY(state_.mutex);
  bool is_resending_ GUARDED_BY(state_.mutex) = false;  // changes that the caches do not show
  // Whether there is a refusal that no barrier of that kind has failed for.
  bool is_new_to_user_ GUARDED_BY(state_.mutex) = false;
  bool is_new_to_fsync_ GUARDED_BY(state_.mutex) = false;
  std::set<RelPath> unsynced_folders_ GUARDED_BY(state_.mutex);  // likewise, for each folder
  int copy_jobs_ GUARDED_BY(state_.mutex) = 0;
  // When someone else last changed an entry of each folder, and of one too many to remember.
  std::map<RelPath, Clock::time_point> disturbed_ GUARDED_BY(state_.mutex);
  Clock::time_point all_disturbed_ GUARDED_BY(state_.mutex);
  Worker copier_;
};

}  // namespace hermitfs
