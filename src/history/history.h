#pragma once

// One sandbox's history: its newest tree, the steps that led there, and the bytes of their
// versions. It is one folder, which needs no sandbox and no daemon, and can be moved while nobody
// has it open. Other files in that folder are left alone.

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/clock.h"
#include "history/paths.h"
#include "history/steps.h"
#include "history/store.h"
#include "tree/pinned_tree.h"

namespace hermitfs::history {

struct HistorySettings {
  // How much is known of the sandbox's tree. The values are stored.
  enum class Knowledge : uint8_t {
    kNothing,
    kSeed,  // the sandbox may have more, which is nobody's change
    kAll,
  };

  Knowledge knowledge = Knowledge::kNothing;
  std::string workspace;   // empty if no mount has had one
  std::string mountpoint;  // the latest
  bool root_is_home = false;
  int64_t trimmed = 0;  // the steps up to this number have given way to the quota
  HERMITFS_FIELDS(knowledge, workspace, mountpoint, root_is_home, trimmed)
};

// Why bytes are stored, which decides how much of the quota they may fill.
enum class Need {
  kCopy,    // the workspace has them too: a half, and nothing gives way
  kNewest,  // only the sandbox has them: seven eighths, so that a pull still finds room
  kKept,    // they are about to be replaced: all of it
};

// Thread-safe.
class History {
 public:
  static constexpr int64_t kMaxSteps = 10'000;
  using Notify = std::function<void(const std::string&)>;

  // Makes it if it is missing. One that is damaged is set aside first, and `notify` is told.
  static Result<std::unique_ptr<History>> open_or_create(const std::string& folder, uint64_t quota,
                                                         const Notify& notify);
  // ENOENT if there is none. It has no quota.
  static Result<std::unique_ptr<History>> open(const std::string& folder);
  // Reads all of it, if there is one, and changes nothing. kDamaged if it finds a fault.
  static Status check(const std::string& folder);
  static std::string tables_in(const std::string& folder) { return folder + "/history.db"; }

  const std::string& folder() const { return folder_; }
  uint64_t quota() const { return quota_; }
  Tables& tables() { return *tables_; }
  Store& store() { return store_; }
  Steps& steps() { return steps_; }
  Paths& paths() { return paths_; }

  Result<HistorySettings> settings();
  Status change_settings(const std::function<void(HistorySettings&)>& change);
  Status set_knowledge(HistorySettings::Knowledge knowledge);
  // Records that may be large, and so are kept apart from the settings. The values are stored.
  enum class Annex : uint8_t { kLeftAlone = 2, kIntents, kWorkspace };
  // An empty one if there is none.
  template <class Record>
  Result<Record> annex(Annex which) {
    const std::optional<Record> found = TRY(tables_->record<Record>(
        "SELECT record FROM settings WHERE id = ?", {static_cast<int64_t>(which)}));
    return found.value_or(Record());
  }
  template <class Record>
  Status set_annex(Annex which, const Record& record) {
    return tables_->run("REPLACE INTO settings VALUES (?, ?)",
                        {static_cast<int64_t>(which), encode(record)});
  }
  Result<PlaceRecord> set_workspace(const std::string& folder, bool mirrored);
  Result<std::optional<PlaceRecord>> workspace();
  // The id of the last entry that the sandbox's tree at that step rests on. 0 is the seed.
  Result<int64_t> last_entry_of(int64_t step_number);

  // As Steps::close(), and drops the oldest steps past kMaxSteps.
  Result<int64_t> close(OpenStep& step);

  // The rest is in quota.cpp.

  // Drops what the quota allows until `bytes` more fit. EDQUOT or ENOSPC if they do not.
  Status make_room(uint64_t bytes, Need need);
  // Makes room for recording that many paths.
  Status make_room_for(const Nodes& nodes);
  // EDQUOT if a file that takes `bytes` on the disk is not even worth trying.
  Status check_room(uint64_t bytes) const;
  ContentWriter::MakeRoom room_for(Need need);
  // A label that keeps its content from giving way until the next step is closed.
  Result<ContentLabel> label_for_next_step(const RelPath& path);
  // Stores the version that `tree` has at `path`, or that its file there begins with. sync::kRaced
  // if it does not. `is_own` makes it the host's last own version of that path.
  Status keep(PinnedTree& tree, const RelPath& path, const Node& node, bool is_own = false);

 private:
  History(std::string folder, uint64_t quota, std::unique_ptr<Tables> tables);

  Error over_quota() const;
  Status evict(uint64_t goal, bool only_intermediate);
  Status trim_steps(int64_t count);

  const std::string folder_;
  const uint64_t quota_;
  const std::unique_ptr<Tables> tables_;
  Store store_;
  Steps steps_;
  Paths paths_;
  // Eviction reads every content's row, so after one that fell short the next waits for a while.
  std::atomic<Clock::time_point> next_eviction_{};
};

// Passes the first `node.size` bytes of the file or symlink to `writer`, as one content.
Status write_from_tree(ContentWriter& writer, ContentLabel label, PinnedTree& tree,
                       const Node& node);

}  // namespace hermitfs::history
