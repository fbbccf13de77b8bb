#pragma once

// The list of steps. A step has an entry for each path that it changed in each place.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "history/tables.h"
#include "history/version.h"
#include "tree/ownership.h"

namespace hermitfs::history {

// The values are stored.
enum class StepKind : uint8_t {
  kCommand,
  kSync,        // what changed in the sandbox while no command ran
  kAgentWrite,  // writes through a mount on which they count like a command's
  kPull,
  kPush,
  kMountWrite,  // a person's writes through the mount
  kWorkspace,   // edits in a mirror's workspace itself
  kUndo,
  kRedo,
  kAdopt,  // what a mirror's first sync replaced in the workspace
};

inline bool bare_undo_takes(StepKind kind) { return kind <= StepKind::kPush; }
std::string_view name_of(StepKind kind);

struct StepInfo {
  StepKind kind = StepKind::kSync;
  int64_t time_ns = 0;             // of its end
  std::vector<std::string> words;  // of its command
  std::optional<int> status;       // absent if the command went on, or was cut off
  // Of a command that has ended: the latest step at its start, or at that of a command which
  // overlapped it. Those between may hold its work.
  std::optional<int64_t> since;
  std::string detail;  // a pull's folder, or what an undo took back
  // Files and symlinks.
  uint64_t added = 0;
  uint64_t modified = 0;
  uint64_t deleted = 0;
  HERMITFS_FIELDS(kind, time_ns, words, status, since, detail, added, modified, deleted)
};

// A step that can still get entries. It is stored with its first, and numbered when it is closed.
struct OpenStep {
  explicit OpenStep(StepKind kind = StepKind::kSync);
  int64_t id;
  StepInfo info;
};

struct Step {
  int64_t id = 0;
  int64_t number = 0;
  int64_t last_entry = 0;  // the sandbox's tree at this step is what the entries up to here made it
  bool is_undone = false;
  StepInfo info;
};

struct Transition {
  Node before;
  Node after;
  // In a folder, if the step moved the base of the path's next merge.
  std::optional<Node> base_before;
  std::optional<Node> base_after;
  std::optional<Ownership> ownership;  // of `before`, unless a new file gets the same
  HERMITFS_FIELDS(before, after, base_before, base_after, ownership)

  bool changes_path() const { return !same_version(before, after); }
  // The rules leave it out from here on, so what the step did to it is unknown.
  bool hides_path() const { return after.kind == sync::Kind::kLeftOut; }
  bool changes_base() const { return base_before && !same_version(*base_before, *base_after); }
};

struct StepEntry : Transition {
  int64_t id = 0;  // grows with time
  int64_t step = 0;
  Place place = kSandbox;
  RelPath path;
  int64_t undone_by = 0;  // the id of a step
};

// Thread-safe.
class Steps {
 public:
  explicit Steps(Tables& tables) : tables_(tables) {}

  // A transition that goes on from the step's last one of that path is merged with it.
  Status record(const OpenStep& step, Place place, const RelPath& path, Transition transition);
  // Returns its number, or 0 if it changed nothing. `step` is then a new one of its kind.
  Result<int64_t> close(OpenStep& step);
  // Those that a killed daemon left open.
  Result<std::vector<Step>> abandoned();
  Status close_abandoned();
  Status amend(int64_t number, const std::function<void(StepInfo&)>& change);

  // 0 before the first step.
  Result<int64_t> latest_number();
  Result<int64_t> count();
  Result<int64_t> count_undoable();
  // ENOENT says which steps there are.
  Result<Step> at(int64_t number);
  // The step that an entry belongs to, which may be open.
  Result<Step> of(const StepEntry& entry);
  // From the latest back, until `visit` returns false.
  Status for_each(const std::function<Result<bool>(const Step&)>& visit);
  // The earliest ones after that number.
  Result<std::vector<Step>> after(int64_t number, int64_t most);

  // In the order of time.
  Result<std::vector<StepEntry>> entries(int64_t step_id);
  Result<std::optional<StepEntry>> latest_entry(Place place, const RelPath& path);
  Result<std::vector<StepEntry>> entries_after(Place place, int64_t last_entry);
  // The numbers of the steps with an entry at or below `path` that is not undone, the latest first.
  Result<std::vector<int64_t>> touching(const RelPath& path);
  // What the step did to each path, in whichever place shows it best.
  Result<std::map<RelPath, Transition>> changes(int64_t step_id, StepKind kind);
  // What the sandbox had at that step, for the paths that have changed since.
  Result<std::map<RelPath, Node>> versions_at(int64_t last_entry);

  Status mark_undone(int64_t entry_id, int64_t undo_id);
  Status unmark_undone(int64_t undo_id);
  Status erase_entry(int64_t entry_id);
  Status erase_if_empty(int64_t step_id);

 private:
  Result<std::vector<Step>> select_steps(std::string_view rest, Tables::Values values);
  Result<std::vector<StepEntry>> select_entries(std::string_view rest, Tables::Values values);
  Result<int64_t> last_closed_entry();

  Tables& tables_;
};

}  // namespace hermitfs::history
