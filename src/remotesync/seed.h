#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "policy/rules.h"
#include "sync/side.h"
#include "wire/link.h"

namespace hermitfs {

namespace history {
class History;
}

struct SeedProgress {
  uint64_t files = 0;  // stored in the sandbox so far
  uint64_t bytes = 0;
  // Zero until the workspace has been measured, which goes on beside the upload.
  uint64_t total_files = 0;
  uint64_t total_bytes = 0;
};

struct SeedOptions {
  enum class Placement {
    // Into a temporary sibling of the root, which one rename publishes. A root that holds anything
    // is left as it is. EBUSY, before anything is sent, if an empty root cannot be replaced.
    kRename,
    // Straight into the root, whatever it holds; the host's files replace those of the same name.
    // The caller keeps a record of "seeding", serves nothing meanwhile, and calls again to resume.
    kInPlace,
  };

  std::string workspace;  // on the host
  Placement placement = Placement::kRename;

  // A second folder of the host, or empty, and its place in the sandbox: absolute, or relative to
  // the home. Its files arrive read-only. If that place and the root are siblings whose parent is
  // still missing, one rename publishes both. Otherwise it is complete before the root is.
  std::string agent_workspace;
  std::string agent_folder;

  // The history that is to start with this seed; null for none.
  history::History* history = nullptr;
  // If set, it sends the root's files in place of the workspace's, as sync::send_diff() would.
  std::function<Status(sync::Sink&)> send_tree;
  // Runs on the caller's thread, at most 20 times a second and once at the end.
  std::function<void(const SeedProgress&)> progress;
};

struct SeedReport {
  static constexpr size_t kMaxListed = 1000;

  bool seeded = false;  // false if the sandbox had a workspace already
  uint64_t files = 0;
  uint64_t bytes = 0;
  std::vector<LeftOut> left_out;  // the first kMaxListed; a folder stands for all that it holds
  uint64_t left_out_count = 0;
  HERMITFS_FIELDS(seeded, files, bytes, left_out, left_out_count)
};

// Copies a host folder to the root of an open Link, except what the rules leave out. On success the
// root exists and is pinned, seeded or not. An InterruptScope ends it early.
Result<SeedReport> seed(Link& link, const SeedOptions& options);

// Whether the root holds anything, so that a seed would leave it as it is.
Result<bool> holds_workspace(Link& link);

}  // namespace hermitfs
