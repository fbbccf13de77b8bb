#pragma once

#include <string>

#include "sandbox/registry.h"
#include "sync/manifest.h"

namespace hermitfs {

// What a rescue need not save: the paths that the sandbox was seeded with, or had at a mirror's
// last sync, as far as the host's workspace still has them on its disk. A damaged manifest is set
// aside in `aside_folder`, since its own folder may be about to go with the sandbox.
Result<sync::Manifest> rescue_base(const SandboxRecord& record, const std::string& aside_folder);

}  // namespace hermitfs
