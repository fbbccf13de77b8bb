#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "base/result.h"
#include "tree/pinned_tree.h"
#include "wire/link.h"

namespace hermitfs {

struct MirrorOptions {
  std::shared_ptr<PinnedTree> workspace;
  // For this sandbox and root alone, and the same at every mount of them. It is made if missing.
  std::string state_folder;
  // The backend's id for the sandbox.
  std::string sandbox_id;
  // Nothing comes down.
  bool read_only = false;
  // The most bytes of replaced and deleted content to keep for undo().
  uint64_t undo_quota = 0;
};

// One command's passage through the mirror.
struct Turn {
  // For SendOptions::connection: only a command that starts on it is sure to see the host's
  // changes.
  uint64_t connection = 0;
  uint64_t first_undo_step = 0;
  uint64_t engine_mark = 0;
  uint64_t removed_files = 0;  // the wipe guard's count at the start
};

// What a sync, or an undo, has to tell the user.
struct SyncReport {
  // False after a new conflict, an unreadable file or a held change: the command exits with 1.
  bool settled = true;
  // Printable lines: what is new, and always why it is not settled.
  std::vector<std::string> notices;
};

// Called now and then during a long sync, on the caller's thread.
using SyncProgress = std::function<void(uint64_t files, uint64_t bytes)>;

// Keeps the host's workspace and the sandbox's alike for as long as it lives. Any thread may call
// it, and its waits end early under an InterruptScope.
class Mirror {
 public:
  // Make it before the Link is opened, with LinkOptions::accept_new_root set, and close the Link
  // before destroying it.
  static Result<std::unique_ptr<Mirror>> create(Link& link, MirrorOptions options);
  virtual ~Mirror() = default;

  // Gets ahead with the host's scan while the Link connects. What fails here fails again in
  // start().
  virtual void warm_up() = 0;
  // The first sync, once the Link is open. It makes the sandbox's root if that is missing, and
  // refuses one that overlaps the workspace. From then on, changes flow by themselves.
  virtual Result<SyncReport> start(const SyncProgress& progress) = 0;

  // Returns once the host's changes are on their way, so that a command sent next will see them.
  virtual Result<Turn> before_command() = 0;
  // `exited` says that the agent reported the command's exit, and so has announced its changes.
  virtual Result<SyncReport> after_command(const Turn& turn, bool exited) = 0;

  // Returns once both sides agree.
  virtual Result<SyncReport> sync(bool accept_deletes, const SyncProgress& progress) = 0;
  // The last sync, after the kernel has let go. It also waits for both disks.
  virtual Result<SyncReport> finish(const SyncProgress& progress) = 0;
  // Gives back what the last command or sync changed on the host.
  virtual Result<SyncReport> undo() = 0;

  // Never waits for the sandbox. An object with "pending" and "undo_steps" (numbers), "problem"
  // (text, often empty), and "conflicts", "held", "left_out", "unreadable" and "left_alone" (arrays
  // of objects with a printable "path" and "reason").
  virtual nlohmann::json status() const = 0;
};

}  // namespace hermitfs
