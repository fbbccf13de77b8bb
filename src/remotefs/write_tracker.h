#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/clock.h"
#include "wire/file_messages.h"

namespace hermitfs {

// A file that lacks data whose write(2) had succeeded.
struct LostWrite {
  RelPath path;
  std::string reason;

  // A sentence for a person, with the way out.
  std::string text() const;
  bool operator==(const LostWrite&) const = default;
};

// What has become of the changes made through the mount: which files have lost a write, and which
// files and folders a restart of the sandbox could set back. Not thread-safe.
class WriteTracker {
 public:
  struct Written {
    FileId id;
    RelPath path;
    msg::Unflushed unflushed;
  };

  explicit WriteTracker(std::string boot_id, TimeSource now = Clock::now)
      : now_(std::move(now)), boot_id_(std::move(boot_id)) {}

  // The sandbox has made a change to this file, or to this folder's names.
  void acknowledged(const Attr& after, const std::optional<RelPath>& path, bool created = false);
  // The latest change to the file replaced bytes of it, so its size cannot show that it was stored.
  void overwritten(const FileId& id);
  // The latest change to the file left a byte other than zero at `offset`.
  void wrote_nonzero(const FileId& id, uint64_t offset);
  // An fsync has covered all changes so far.
  void flushed(const FileId& id);
  void lost(const FileId& id, const std::optional<RelPath>& path, const Error& cause);
  // For a file that is not known to be at `path`, since its opening failed or a restart took it.
  // The loss holds for whatever has that name, until the name is written again.
  void lost_by_name(const FileId& id, const RelPath& path, const Error& cause);
  // Sets whether a file with a lost write is closed to readers until it changes. Its writer may
  // believe it complete, and copy it over a good file.
  void withhold(const Attr& attr, bool withheld);
  // The file was cut to nothing, so no earlier loss matters.
  void emptied(const FileId& id);

  // These follow a file's attributes and names. `own` is for the outcome of a request of ours.
  void seen(const Attr& attr, bool own);
  void named(const RelPath& path, const FileId& id);
  void unnamed(const RelPath& top, bool own);
  void written_by_others(const RelPath& path);
  void renamed(const RelPath& from, const RelPath& to, bool exchange);
  // For the end of each connection, and of each attempt at one.
  void disconnected();
  // For each connection. After a restart, returns the files that were not flushed, the latest
  // first.
  std::vector<Written> connected(const std::string& boot_id);

  bool tracks(const FileId& id) const { return records_.contains(id); }
  std::optional<RelPath> path_of(const FileId& id) const;
  bool is_created_by_us(const FileId& id) const;
  bool is_last_changed_by_us(const Attr& attr) const;
  std::optional<Error> loss(const RelPath& path, const FileId& id) const;
  std::optional<Error> loss_by_name(const RelPath& path) const;
  // The loss for which it is withheld, unless someone else has changed it since.
  std::optional<Error> why_withheld(const RelPath& path, const Attr& attr) const;
  std::optional<msg::Unflushed> unflushed(const FileId& id) const;
  // Those that still have a name, by path.
  std::vector<LostWrite> lost_writes() const;

  // As with a disk's write error, a restart that caught changes unflushed fails one fsync of each
  // handle that is open, or else the next. A new handle starts with `known` from
  // restarts_reported().
  uint64_t restarts_reported(const FileId& id) const;
  Status report_restart(const FileId& id, uint64_t& known);

  static Error restart_error();
  // For a call that is refused because of `loss`. It logs `why`.
  static Error refuse(const Error& loss, std::string why);

 private:
  struct Record {
    std::optional<RelPath> path;
    std::optional<Error> loss;
    std::optional<msg::Unflushed> unflushed;
    Clock::time_point changed;
    Stamp own_stamp;
    bool is_file = true;
    bool created = false;
    bool withheld = false;
    bool by_name = false;      // see lost_by_name()
    bool overwritten = false;  // since it was last flushed
    uint64_t restart = 0;      // the latest that caught it unflushed, by count
    uint64_t restart_reported = 0;
  };

  const Record* find_lost_by_name(const RelPath& path) const;
  static void note_size(Record& record, uint64_t size);
  void set_path(const FileId& id, Record& record, const std::optional<RelPath>& path);
  std::vector<std::pair<RelPath, FileId>> take_below(const RelPath& top);
  void forget_old_changes();

  const TimeSource now_;
  bool connected_ = true;
  std::string boot_id_;
  uint64_t restarts_ = 0;
  std::unordered_map<FileId, Record> records_;
  std::map<RelPath, FileId> by_path_;
  std::unordered_set<FileId> with_loss_;
  Clock::time_point swept_ = now_();
};

}  // namespace hermitfs
