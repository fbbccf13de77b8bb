#pragma once

#include <string>

#include "base/result.h"

namespace hermitfs {

// Writes the manifest for the rescue of a mirror: the paths that both sides last agreed on, and
// that `workspace` still has with that very content, on its disk. Whatever cannot be read is left
// out, be it a file, the workspace or the baseline, so that the rescue saves the sandbox's copy.
Status write_mirror_manifest(const std::string& baseline_path, const std::string& workspace,
                             const std::string& manifest_path);

}  // namespace hermitfs
