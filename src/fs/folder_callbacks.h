#pragma once

// The callbacks on an open folder.

#include <fuse_lowlevel.h>

namespace hermitfs {

void on_opendir(fuse_req_t request, fuse_ino_t folder, fuse_file_info* info);
void on_releasedir(fuse_req_t request, fuse_ino_t folder, fuse_file_info* info);
void on_readdir(fuse_req_t request, fuse_ino_t folder, size_t size, off_t offset,
                fuse_file_info* info);
void on_readdirplus(fuse_req_t request, fuse_ino_t folder, size_t size, off_t offset,
                    fuse_file_info* info);
void on_fsyncdir(fuse_req_t request, fuse_ino_t folder, int data_only, fuse_file_info* info);

}  // namespace hermitfs
