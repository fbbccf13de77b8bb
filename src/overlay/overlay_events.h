#pragma once

#include <memory>

#include "overlay/sides.h"
#include "tree/events.h"

namespace hermitfs::overlay {

// The workspace's events for paths that cross, and the sandbox's for the others. Both arguments
// must outlive the result.
std::unique_ptr<EventSource> make_overlay_events(Sides& sides, EventSource& hosts);

}  // namespace hermitfs::overlay
