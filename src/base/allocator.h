#pragma once

#include <malloc.h>

namespace hermitfs {

// For the daemon and the agent, before they start a thread.
inline void tune_allocator() {
  // Work moves between threads. With an arena for each, one could not reuse what another has freed,
  // which costs a mirror a quarter more memory.
  ::mallopt(M_ARENA_MAX, 1);
  // Bulk data would otherwise have the allocator return its pages and fault them in again.
  ::mallopt(M_MMAP_THRESHOLD, 1 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 4 << 20);
}

}  // namespace hermitfs
