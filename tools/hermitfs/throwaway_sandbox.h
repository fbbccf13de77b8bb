#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/process.h"
#include "sandbox/sandbox.h"

namespace hermitfs {

// A sandbox with the settings of the user's own, but with a random name, and on a shared machine a
// random folder. It is mounted by a child, `hermitfs mount -f`.
class ThrowawaySandbox {
 public:
  // Makes nothing yet.
  explicit ThrowawaySandbox(Settings like);

  std::string source() const { return settings_.source(); }
  // On the host, once mount() has been called: it holds the folders "seed" and "mount".
  const std::string& scratch_folder() const { return scratch_; }
  std::string mountpoint() const { return scratch_ + "/mount"; }

  // Seeds it with one file, "seeded", which holds its own name. An InterruptScope ends the wait.
  Status mount();
  // Ends the programs that carry the link, as a failing network would.
  Status cut_link() const;
  // Undoes whatever mount() did, however far that came.
  Status remove(const Notify& notify);

 private:
  Result<Program> mount_command() const;
  Status await_mount();
  Status end_mount();

  Settings settings_;
  std::string scratch_;
  std::optional<Process> daemon_;
};

}  // namespace hermitfs
