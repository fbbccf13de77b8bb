#pragma once

#include <fuse_lowlevel.h>

// The callbacks for the requests of the Replayer's helper. None of them changes anything.
namespace hermitfs::replayed {

void on_lookup(fuse_req_t request, fuse_ino_t parent, const char* name);
void on_getattr(fuse_req_t request, fuse_ino_t node, fuse_file_info* info);
void on_setattr(fuse_req_t request, fuse_ino_t node, struct stat* wanted, int which,
                fuse_file_info* info);
void on_mknod(fuse_req_t request, fuse_ino_t parent, const char* name, mode_t mode, dev_t device);
void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char* name, mode_t mode);
void on_remove(fuse_req_t request, fuse_ino_t parent, const char* name);
void on_rename(fuse_req_t request, fuse_ino_t parent, const char* name, fuse_ino_t new_parent,
               const char* new_name, unsigned flags);
// The file gets no handle, by which its flush and its release are told from others.
void on_open(fuse_req_t request, fuse_ino_t node, fuse_file_info* info);
void on_statfs(fuse_req_t request, fuse_ino_t node);

}  // namespace hermitfs::replayed
