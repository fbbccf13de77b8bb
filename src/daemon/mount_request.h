#pragma once

#include <string>
#include <vector>

#include "sandbox/sandbox.h"
#include "sandbox/settings.h"

namespace hermitfs {

// All that `hermitfs mount` was asked for.
struct MountRequest {
  Settings settings;
  std::string mountpoint;
  bool trust_git = false;
  bool executable = false;
  std::vector<std::string> fuse_options;    // beyond those that the members above imply
  uint64_t undo_quota = uint64_t{4} << 30;  // of the history
  bool agent_writes = false;                // writes through the mount count like a command's
  SandboxStart start;
  // The daemon ends once the machine is proved gone, for a caller that then mounts again.
  bool ends_with_machine = false;
  bool foreground = false;
  // mount(8) is the caller, and has added options of its own.
  bool from_mount_helper = false;
};

// From mebibytes as text, to bytes.
Result<uint64_t> parse_undo_quota(const std::string& text);

// Applies the text of one -o: options as mount(8) and sshfs know them, and our own flags without
// their dashes. Commas separate them, and "\," is a comma within one. EINVAL names a bad one.
Status apply_mount_options(MountRequest& request, const std::string& text);

}  // namespace hermitfs
