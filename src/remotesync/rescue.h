#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "sync/manifest.h"
#include "wire/link.h"

namespace hermitfs {

struct RescueOptions {
  // Ends in .tar.zst, in a folder that exists. A file there is replaced only by a whole archive.
  std::string archive_path;
  bool without_repository = false;  // leaves out the root's .git

  // Bounds on what a lying agent can make the host do.
  uint64_t max_entries = 10'000'000;
  uint64_t max_content = uint64_t{1} << 40;  // before compression
  uint64_t max_archive = uint64_t{128} << 30;
  uint64_t keep_free = uint64_t{256} << 20;  // on the host's disk
};

struct RescueReport {
  bool saved = false;    // false if nothing differs, so no archive was written
  uint64_t entries = 0;  // new or changed
  uint64_t deleted = 0;
  uint64_t bytes = 0;  // of the archive
  // Set if some paths could not be read. The archive has the rest, but the sandbox still holds
  // work that is nowhere else, and must not be removed unasked.
  std::optional<Error> incomplete;
};

// Saves what differs from `base` in the root of an open Link, .git included, as an archive that
// only its owner can read. A sandbox without a root has nothing to save. An InterruptScope ends it
// early.
Result<RescueReport> rescue(Link& link, const sync::Manifest& base, const RescueOptions& options);

}  // namespace hermitfs
