#include "remote/rescue_archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <sys/statvfs.h>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs {

Result<std::unique_ptr<RescueArchive>> RescueArchive::create(const RescueOptions& options) {
  std::unique_ptr<RescueArchive> self(new RescueArchive(options));
  self->file_ = TRY(PartialFile::create(options.archive_path));
  archive* const out = self->archive_ = archive_write_new();
  // GNU's format takes names as bytes; pax would want them in UTF-8.
  TRY(self->check(archive_write_set_format_gnutar(out)));
  TRY(self->check(archive_write_add_filter_zstd(out)));
  TRY(self->check(archive_write_set_bytes_per_block(out, 0)));
  const auto store = [](archive*, void* owner, const void* data, size_t size) -> la_ssize_t {
    auto& to = *static_cast<RescueArchive*>(owner);
    if (to.stored_) to.stored_ = to.store({static_cast<const char*>(data), size});
    return to.stored_ ? static_cast<la_ssize_t>(size) : -1;
  };
  TRY(self->check(archive_write_open(out, self.get(), nullptr, store, nullptr)));
  return self;
}

RescueArchive::~RescueArchive() {
  // Or libarchive would first fill up a member that was cut short, however large.
  stored_ = Error{ECANCELED, "abandoned"};
  archive_write_free(archive_);
}

Status RescueArchive::check(long returned) const {
  TRY(stored_);
  if (returned >= 0) return {};
  const char* why = archive_error_string(archive_);
  return Error{EIO, "libarchive: " + printable(why != nullptr ? why : "failed")};
}

Status RescueArchive::store(std::string_view compressed) {
  size_ += compressed.size();
  if (size_ > options_.max_archive)
    return Error{EFBIG,
                 "the archive would be over " + std::to_string(options_.max_archive) + " bytes"};
  struct statvfs disk {};
  TRY(check_call(::fstatvfs(file_->fd(), &disk), "statvfs"));
  if (disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < options_.keep_free + compressed.size())
    return Error{ENOSPC, "the host's disk is nearly full; free some space and try again"};
  return write_all(file_->fd(), compressed);
}

Status RescueArchive::begin(const Member& member) {
  if (member.size > options_.max_content - content_)
    return Error{EFBIG, "it holds over " + std::to_string(options_.max_content) + " bytes"};
  content_ += member.size;

  const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(archive_entry_new(),
                                                                       archive_entry_free);
  const uint32_t owner_needs = S_ISDIR(member.mode) ? S_IRWXU : S_IRUSR;
  archive_entry_copy_pathname(entry.get(), member.name.c_str());
  archive_entry_set_mode(entry.get(), (member.mode & (S_IFMT | 0755)) | owner_needs);
  archive_entry_set_mtime(entry.get(), to_timespec(member.mtime_ns).tv_sec, 0);
  archive_entry_set_size(entry.get(), static_cast<la_int64_t>(member.size));
  if (S_ISLNK(member.mode)) archive_entry_copy_symlink(entry.get(), member.target.c_str());
  return check(archive_write_header(archive_, entry.get()));
}

Status RescueArchive::write(std::string_view data) {
  return data.empty() ? Status() : check(archive_write_data(archive_, data.data(), data.size()));
}

Result<uint64_t> RescueArchive::publish() {
  TRY(check(archive_write_close(archive_)));
  TRY(file_->publish_durably());
  return size_;
}

}  // namespace hermitfs
