#pragma once

namespace hermitfs::sync {

// Whether any process has the file behind `fd` open, or mapped, for writing. `fd` itself must be
// read-only. Where the kernel grants no lease (another user's file, gVisor, a network filesystem),
// only the descriptors of the processes that this one may inspect are seen.
bool has_writer(int fd);

}  // namespace hermitfs::sync
