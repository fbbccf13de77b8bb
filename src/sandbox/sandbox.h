#pragma once

// A sandbox as a mount uses it:
//
//   auto sandbox = TRY(Sandbox::acquire(settings, mountpoint, notify));
//   Link link(sandbox->link_options());
//   TRY(link.open());
//   TRY(sandbox->prepare(link, progress));
//   ... serve; mark_used() on use, and save_work() at save_time() and at unmount ...

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "exec/terminal.h"
#include "sandbox/settings.h"
#include "wire/link.h"

namespace hermitfs {

using WallTime = std::chrono::sys_seconds;

// Takes a printable sentence for the user.
using Notify = std::function<void(const std::string&)>;

enum class MountStage : char { kStarting = 's', kServing = 'm', kEnding = 'e' };

// Its waits end early in an InterruptScope. After prepare(), any thread may use it.
class Sandbox {
 public:
  // Bytes of the seed sent so far, and in all.
  using Progress = std::function<void(uint64_t done, uint64_t total)>;

  // Finds or makes the sandbox, which can take minutes. It counts as mounted at `mountpoint`, an
  // absolute path, until this object or its process ends. It starts no thread. `notify` is called
  // from acquire() and prepare() only.
  static Result<std::unique_ptr<Sandbox>> acquire(const Settings& settings,
                                                  const std::string& mountpoint, Notify notify);
  virtual ~Sandbox() = default;

  // As given, with the rest taken from the sandbox's record.
  virtual const Settings& settings() const = 0;
  // Letters, digits and underscores; the same until the sandbox is recreated.
  virtual const std::string& id() const = 0;
  // This sandbox's own, on the host. They exist, and are removed with it.
  virtual const std::string& state_folder() const = 0;
  virtual const std::string& cache_folder() const = 0;

  // Only the first dial may ask the user anything. The Link must not outlive this object.
  virtual LinkOptions link_options() = 0;
  // Leaves the root existing and pinned: seeded in remote mode, and ready for the first sync in
  // mirror mode. It also sends the agent workspace.
  virtual Status prepare(Link& link, const Progress& progress) = 0;

  // True where the agent may not make terminals, so that `exec --pty` needs open_terminal().
  virtual bool lends_terminals() const = 0;
  // Over the Link's present connection.
  virtual Result<std::unique_ptr<Terminal>> open_terminal(const CommandSpec& spec) = 0;

  // Lets other commands tell a mount to wait for from one that is in their way.
  virtual void set_stage(MountStage stage) = 0;
  // Holds off `prune` after the unmount. Cheap enough for every command.
  virtual void mark_used() = 0;

  // When the provider deletes the machine, if it does.
  virtual std::optional<WallTime> expiry() const = 0;
  // When save_work() is due, shortly before that; nothing if there is no need.
  virtual std::optional<WallTime> save_time() const = 0;
  // For a sandbox that expires, saves what only it has and returns the archive's path.
  // Empty if there is nothing to save, and at once for any other sandbox.
  virtual Result<std::string> save_work(Link& link) = 0;
};

}  // namespace hermitfs
