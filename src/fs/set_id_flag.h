#pragma once

#include "base/result.h"

struct fuse_session;

namespace hermitfs {

// Tells the kernel that the filesystem clears set-id bits itself (FUSE_HANDLE_KILLPRIV_V2; see
// Filesystem::clear_set_id()). Otherwise a filesystem that has extended attributes is asked for
// `security.capability` before every write, which doubles the requests. Call it after mounting.
// It also has libfuse write through NoticeHelper, since a session has only one such hook.
Status claim_set_id_handling(fuse_session* session);

}  // namespace hermitfs
