#pragma once

// The host's record of the .gitignore files that a sandbox has edited.
//
// Such an edit comes down like any other, but must not let a host file go up. So unless it only
// adds patterns, the version that it replaces is kept, and a path stays ignored if any kept version
// ignores it. A line that the user later removes, or a `!` line that the user adds, counts for the
// kept versions too. They stop counting once the user has put back all that they had. A line that
// the sandbox adds and removes again during one mount is forgotten, if it matches nothing here.
//
// The records are in the state folder, by the file's absolute path, and outlive every sandbox.

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/fields.h"
#include "base/mutex.h"
#include "base/unique_fd.h"
#include "policy/rule_inputs.h"

namespace hermitfs {

// True if `newer` is `older` with more patterns, none of them with `!`, so that it ignores all that
// `older` does.
bool only_adds_to(const std::string& newer, const std::string& older);

// Thread-safe, and safe among processes. Each `file` is an absolute path.
class IgnoreEdits : public std::enable_shared_from_this<IgnoreEdits> {
 public:
  IgnoreEdits(std::string root, FileId root_id);

  // The versions that count beside `current`, which is what the file holds.
  std::vector<std::string> earlier_versions(const std::string& file, const std::string& current);
  // The workspace's folders whose .gitignore has a record.
  std::vector<RelPath> folders();
  // Takes in what other objects have recorded, for one stat call.
  void refresh();
  // Changes with the records that this object knows.
  uint64_t revision();

  // Returns once the file's content is recorded on the disk. The edit ends with the result's life.
  Result<std::shared_ptr<void>> begin(const std::string& file);

 private:
  struct Record {
    static constexpr int kFormat = 1;

    int format = 0;
    std::string file;
    // The workspace, by which the record is found again after the user has moved that.
    std::string root;
    FileId root_id;
    std::vector<std::string> earlier;
    std::optional<std::string> written;  // what the sandbox left; unknown while its edit lasts
    bool restored = false;               // the user has put back all that `earlier` has
    HERMITFS_FIELDS(format, file, root, root_id, earlier, written, restored)

    // `earlier`, with the user's edits since `written`.
    std::vector<std::string> rebased(const std::string& current) const;
    bool is_restored(const std::string& current) const;
  };
  struct Loaded {
    RuleInputs input;
    Record record;
  };

  void refresh_locked() REQUIRES(mutex_);
  Record load(const std::string& name, RuleInputs& input) const;
  void adopt_if_moved(const std::string& name, Record record) const;
  Result<UniqueFd> lock_folder() const;
  Status store(Record record) const;
  Status check_room(const Record& record) const REQUIRES(mutex_);
  Status end(const std::string& file);
  void forget_retracted_lines(Record& record) REQUIRES(mutex_);

  const std::string root_;
  const FileId root_id_;
  const std::string folder_;

  Mutex mutex_;
  RuleInputs folder_input_ GUARDED_BY(mutex_);
  std::map<std::string, Loaded> records_ GUARDED_BY(mutex_);  // by the names of their files
  std::map<std::string, size_t> open_edits_ GUARDED_BY(mutex_);
  std::map<std::string, std::set<std::string>> added_lines_ GUARDED_BY(mutex_);  // by file
  uint64_t revision_ GUARDED_BY(mutex_) = 0;
};

}  // namespace hermitfs
