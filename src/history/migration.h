#pragma once

// Takes into a history what hermitfs 0.1.0 kept in a sandbox's state folder in its place. Each file
// is deleted once its content is on the disk in the history.

#include <string>

#include "history/history.h"
#include "sync/manifest.h"

namespace hermitfs::history {

// The seed's manifest, and a mirror's undo log. `workspace` is the mirror's, if it is one. What is
// damaged moves into the history's folder instead, and `notify` is told.
Status migrate(History& history, const std::string& state_folder, const std::string& workspace,
               const History::Notify& notify);

// The baseline of the pulls to a folder, which is found only by that folder's path.
Status migrate_pulls(History& history, const std::string& state_folder, const PlaceRecord& place,
                     bool keeps_file);

// The folder in a history's own with what migrate() could not read.
inline constexpr const char* kUnmigratedFolder = "/unmigrated";

// kDamaged if these are not the bytes of a manifest.
Result<sync::Manifest> parse_manifest(std::string_view bytes);

}  // namespace hermitfs::history
