#pragma once

// What hermitfs knows about its sandboxes, between mounts and across crashes.

#include <sys/types.h>

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "backends/backend.h"
#include "base/database.h"

namespace hermitfs {

// An archive of work, which outlives its sandbox.
struct SavedWork {
  std::string source;
  std::string path;
  WallTime time;
};

// One thread at a time may use an object. Each call is atomic among processes, and on the disk
// when it returns. One that finds the registry damaged rebuilds it, logs a warning and goes on.
class Registry final : public RecordStore {
 public:
  // A rebuild during this call is reported to `notify`, if that is given, and else to the log.
  static Result<Registry> open(const Notify& notify = {});
  // kDamaged if open() would have to rebuild it.
  static Status check();

  Result<std::optional<SandboxRecord>> find(const std::string& source);
  Result<std::vector<SandboxRecord>> all();
  // A sentence for each sandbox whose state folder has outlived its record.
  Result<std::vector<std::string>> unrecorded();
  Status store(const SandboxRecord& record) override;
  Status forget(const SandboxRecord& record) override;
  Result<bool> is_mounted(const SandboxRecord& record) override;
  // Changes nothing but the time of last use.
  Status touch(const SandboxRecord& record);

  // Where the sandbox's archive belongs. It is listed from now on, whenever a file is there.
  Result<std::string> reserve_archive(const SandboxRecord& record);
  // Oldest first.
  Result<std::vector<SavedWork>> saved_work();

 private:
  explicit Registry(std::string path) : path_(std::move(path)) {}
  // Runs `work` under the registry's lock, and again after a rebuild if it meets damage.
  template <class Work>
  std::invoke_result_t<Work, Database&> use(Work work, const Notify& notify = {});

  std::string path_;
  std::optional<Database> database_;
  ino_t inode_ = 0;  // of database_'s file, which another process may set aside
};

}  // namespace hermitfs
