#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/unique_fd.h"
#include "wire/deferred_messages.h"

namespace hermitfs {

// The deferred changes that the sandbox has not made: those that await their answer, and those that
// it refused. On disk it is a log of checksummed records, which is cut back as it empties. It
// survives a killed daemon, and like any file it needs a sync to survive a power cut.
// Not thread-safe.
class ChangeJournal {
 public:
  // The refusal of every change that was meant for a root which has been replaced since.
  static constexpr int kRootReplaced = ENXIO;

  struct Entry {
    msg::Deferred change;
    int refusal = 0;
    HERMITFS_FIELDS(change, refusal)
  };

  // The journal in a sandbox's state folder. EWOULDBLOCK while another mount has it.
  static Result<ChangeJournal> open(const std::string& state_folder, const FileId& root);
  // Whether open() would find changes, or something else to report.
  static bool holds_changes(const std::string& state_folder);

  const std::string& path() const { return path_; }
  // A sentence if open() has set a damaged file aside, and else empty.
  const std::string& damage() const { return damage_; }
  // By serial.
  const std::map<uint64_t, Entry>& entries() const { return entries_; }
  std::vector<msg::Deferred> changes() const;
  size_t refused() const { return refused_; }
  size_t outstanding() const { return entries_.size() - refused_; }
  uint64_t last_serial() const { return header_.last_serial; }

  // Gives the change its serial, and stores it.
  Status add(msg::Deferred& change);
  void answer(uint64_t serial, const msg::DeferredOutcome& outcome);
  // These two are for a journal with nothing outstanding. The first makes the refused changes
  // outstanding again, under new serials, and the second forgets them.
  Status renew_refused();
  Status discard_refused();
  // Drops from the file what has been answered.
  Status compact(bool durable);

 private:
  struct Header {
    uint32_t format = 0;
    std::string name;
    uint64_t last_serial = 0;
    FileId root;
    HERMITFS_FIELDS(format, name, last_serial, root)
  };
  struct Record;

  explicit ChangeJournal(const std::string& state_folder);
  Status load();
  void take(Record record);
  void resolve(msg::Deferred& change) const;
  Status append(const Record& record);
  Status replace(std::map<uint64_t, Entry> entries, bool durable);

  std::string path_;
  UniqueFd lock_;
  UniqueFd fd_;
  uint64_t header_size_ = 0;
  uint64_t size_ = 0;
  Header header_;
  std::map<uint64_t, Entry> entries_;
  size_t refused_ = 0;
  std::map<uint64_t, msg::Seen> made_;  // what the latest changes have left
  std::string damage_;
};

}  // namespace hermitfs
