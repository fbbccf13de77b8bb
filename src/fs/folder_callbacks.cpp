#include "fs/folder_callbacks.h"

#include <memory>
#include <string>

#include "fs/answer.h"

namespace hermitfs {
namespace {

using FolderHandle = Filesystem::FolderHandle;

// Adds one item to `page`, and returns false if it does not fit.
bool add_item(fuse_req_t request, fuse_ino_t folder, const FolderItem& item, off_t next, bool plus,
              const Filesystem::Listing& listing, std::string& page, size_t limit) {
  const char* name = item.name.c_str();
  const size_t size = plus ? fuse_add_direntry_plus(request, nullptr, 0, name, nullptr, 0)
                           : fuse_add_direntry(request, nullptr, 0, name, nullptr, 0);
  if (page.size() + size > limit) return false;
  fuse_entry_param entry{};  // with no node, the kernel takes only the name
  entry.attr.st_ino = item.inode;
  entry.attr.st_mode = item.type;
  if (plus && item.name != "." && item.name != "..")
    if (const auto info = filesystem_of(request).look_up_listed({folder, item.name}, listing))
      entry = entry_of(*info);
  page.resize(page.size() + size);
  char* place = &page[page.size() - size];
  plus ? fuse_add_direntry_plus(request, place, size, name, &entry, next)
       : fuse_add_direntry(request, place, size, name, &entry.attr, next);
  return true;
}

void answer_listing(fuse_req_t request, fuse_ino_t folder, size_t size, off_t offset,
                    fuse_file_info* info, bool plus) {
  answer_data(request, [&](Filesystem& fs) -> Result<std::string> {
    Filesystem::Listing listing;
    const auto items = TRY(fs.read_folder(folder, *held_by<FolderHandle>(info), offset, listing));
    std::string page;
    for (off_t at = offset; at < std::ssize(*items); ++at)
      if (!add_item(request, folder, (*items)[at], at + 1, plus, listing, page, size)) break;
    return page;
  });
}

}  // namespace

void on_opendir(fuse_req_t request, fuse_ino_t folder, fuse_file_info* info) {
  Filesystem& filesystem = filesystem_of(request);
  std::unique_ptr<FolderHandle> handle = filesystem.open_folder(folder);
  info->fh = reinterpret_cast<uint64_t>(handle.get());
  info->cache_readdir = handle->uses_cache;
  info->keep_cache = !handle->uses_cache || handle->items;  // another handle may be using it
  if (fuse_reply_open(request, info) == 0)
    std::ignore = handle.release();
  else
    filesystem.release_folder(folder, *handle);
}

void on_releasedir(fuse_req_t request, fuse_ino_t folder, fuse_file_info* info) {
  const std::unique_ptr<FolderHandle> handle(held_by<FolderHandle>(info));
  filesystem_of(request).release_folder(folder, *handle);
  fuse_reply_err(request, 0);
}

void on_readdir(fuse_req_t request, fuse_ino_t folder, size_t size, off_t offset,
                fuse_file_info* info) {
  answer_listing(request, folder, size, offset, info, false);
}

void on_readdirplus(fuse_req_t request, fuse_ino_t folder, size_t size, off_t offset,
                    fuse_file_info* info) {
  answer_listing(request, folder, size, offset, info, true);
}

void on_fsyncdir(fuse_req_t request, fuse_ino_t folder, int, fuse_file_info*) {
  answer_status(request, [&](Filesystem& fs) { return fs.sync_folder(folder); });
}

}  // namespace hermitfs
