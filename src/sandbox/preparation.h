#pragma once

#include "backends/backend.h"

namespace hermitfs {

// What Sandbox::prepare() does, given the record's lock.
Status prepare_root(Link& link, Backend& backend, const Settings& settings,
                    const Reservation& reservation, const Sandbox::Progress& progress,
                    const Notify& notify);

}  // namespace hermitfs
