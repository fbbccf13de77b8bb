#pragma once

// In remote mode, a command may overwrite a file that was written through the mount before any
// snapshot has seen it. So the host keeps what it has written until the next snapshot is recorded.

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "history/version.h"
#include "tree/write_listener.h"

namespace hermitfs::history {

// What the writes through the mount have made of one path.
struct WrittenFile {
  enum class State { kKnown, kRemoved, kUnknown };
  struct Change {
    std::optional<uint64_t> offset;  // absent for the file's end
    std::string data;
    bool truncates = false;  // at `offset`
  };

  State state = State::kKnown;
  std::optional<RelPath> base;  // the path whose recorded version they began with, if any
  std::optional<Attr> opened;   // what the mount showed of that version
  std::vector<Change> changes;
  std::optional<uint16_t> mode;  // if one was set
  uint16_t mode_if_new = 0644;
};

struct WrittenFiles {
  std::map<RelPath, WrittenFile> files;
  uint64_t bytes = 0;  // of memory
};

// Follows the calls of a WriteListener. One thread at a time may use an object.
class WriteLog {
 public:
  static constexpr uint64_t kMaxBytes = 64 << 20;

  // Whether after_call() needs the file's attributes.
  static bool needs_attr(const WriteCall& call);

  void before_call(const RelPath& path) { under_way_.insert(path); }
  void after_call(const WriteCall& call, const std::optional<Attr>& attr);
  void on_close(const File& file);

  // What has been written since the last call. It counts against kMaxBytes until release().
  WrittenFiles take();
  void release(const WrittenFiles& taken) { bytes_ -= taken.bytes; }

 private:
  struct Entry : WrittenFile {
    uint64_t bytes = 0;
    bool has_changed = false;
  };
  using EntryPtr = std::shared_ptr<Entry>;

  EntryPtr& entry_at(const RelPath& path);
  EntryPtr entry_of(const WriteCall& call);
  void reset(Entry& entry, WrittenFile::State state);
  void forget(const RelPath& top);
  void open(const WriteCall& call, const std::optional<Attr>& attr);
  void add(Entry& entry, std::optional<uint64_t> offset, std::string_view data, bool truncates);
  void remove(const RelPath& path);
  void rename(const RelPath& from, const RelPath& to);

  std::map<RelPath, EntryPtr> entries_;
  std::map<const File*, EntryPtr> open_;
  PathSet moved_;  // below these, the history's paths are not the mount's
  std::multiset<RelPath> under_way_;
  uint64_t bytes_ = 0;
};

}  // namespace hermitfs::history
