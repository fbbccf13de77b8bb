#pragma once

#include "base/result.h"

struct fuse_session;

namespace hermitfs {

// Takes over libfuse's reads and writes of /dev/fuse. Call it after mounting.
//
// - Requests are read through the session's RequestReaders.
// - Notices are written through NoticeHelper.
// - The kernel is told that the filesystem clears set-id bits itself (FUSE_HANDLE_KILLPRIV_V2; see
//   Filesystem::clear_set_id()). Otherwise a filesystem that has extended attributes is asked for
//   `security.capability` before every write, which doubles the requests.
Status take_over_device_io(fuse_session* session);

}  // namespace hermitfs
