#include "remotesync/rescue_archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <sys/statvfs.h>

#include <algorithm>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// A hole counts for this fraction of its length against max_content, since it is not compressed.
constexpr uint64_t kHoleDiscount = 1024;

// libarchive shortens a sparse member's name if it is long, and recodes it if it is not ASCII. Such
// a file's holes are stored as zeros.
bool can_be_sparse(const RescueArchive::Member& member) {
  constexpr size_t kLongestPlainName = 100;
  return !member.holes.empty() && member.name.size() <= kLongestPlainName &&
         std::ranges::all_of(member.name, [](unsigned char byte) { return byte < 0x80; });
}

// Tar stores a sparse file in whole blocks, and needs its first and its last byte. So the holes
// shrink to fit, and those that are out of order or outside the file go.
std::vector<ByteRange> holes_for_tar(const RescueArchive::Member& member) {
  constexpr uint64_t kBlock = 4096;
  std::vector<ByteRange> holes;
  for (const ByteRange& hole : member.holes) {
    if (member.size > INT64_MAX || hole.offset >= member.size) break;
    const uint64_t least = std::max(hole.offset, holes.empty() ? 1 : holes.back().end() + 1);
    const uint64_t start = (least + kBlock - 1) / kBlock * kBlock;
    const uint64_t end = std::min(hole.end(), member.size - 1) / kBlock * kBlock;
    if (start < end) holes.push_back({start, end - start});
  }
  return holes;
}

using EntryPointer = std::unique_ptr<archive_entry, void (*)(archive_entry*)>;

EntryPointer entry_for(const RescueArchive::Member& member) {
  EntryPointer entry(archive_entry_new(), archive_entry_free);
  const uint32_t owner_needs = S_ISDIR(member.mode) ? S_IRWXU : S_IRUSR;
  archive_entry_copy_pathname(entry.get(), member.name.c_str());
  archive_entry_set_mode(entry.get(), (member.mode & (S_IFMT | 0755)) | owner_needs);
  archive_entry_set_mtime(entry.get(), to_timespec(member.mtime_ns).tv_sec, 0);
  archive_entry_set_size(entry.get(), static_cast<la_int64_t>(member.size));
  if (S_ISLNK(member.mode)) archive_entry_copy_symlink(entry.get(), member.target.c_str());
  if (!can_be_sparse(member)) return entry;

  uint64_t start = 0;
  const auto add_data_up_to = [&](uint64_t end) {
    archive_entry_sparse_add_entry(entry.get(), static_cast<la_int64_t>(start),
                                   static_cast<la_int64_t>(end - start));
  };
  for (const ByteRange& hole : member.holes) {
    add_data_up_to(hole.offset);
    start = hole.end();
  }
  add_data_up_to(member.size);
  return entry;
}

}  // namespace

Result<std::unique_ptr<RescueArchive>> RescueArchive::create(const RescueOptions& options) {
  std::unique_ptr<RescueArchive> self(new RescueArchive(options));
  self->file_ = TRY(AtomicFile::create(options.archive_path));
  archive* const out = self->compressor_ = archive_write_new();
  TRY(self->check(out, archive_write_add_filter_zstd(out)));
  TRY(self->open(out, archive_write_set_format_raw));
  TRY(self->check(out, archive_write_header(out, entry_for({"tar", S_IFREG}).get())));
  self->current_ = self->gnu_ = archive_write_new();
  TRY(self->open(self->gnu_, archive_write_set_format_gnutar));
  self->pax_ = archive_write_new();
  TRY(self->open(self->pax_, archive_write_set_format_pax));
  return self;
}

// The compressor's output goes to the file, and that of the other writers to the compressor.
Status RescueArchive::open(archive* writer, int (*set_format)(archive*)) {
  TRY(check(writer, set_format(writer)));
  TRY(check(writer, archive_write_set_bytes_per_block(writer, 0)));
  const auto pass_on = [](archive* from, void* owner, const void* data, size_t size) -> la_ssize_t {
    auto& to = *static_cast<RescueArchive*>(owner);
    if (!to.stored_) return -1;
    to.stored_ = from == to.compressor_
                     ? to.store({static_cast<const char*>(data), size})
                     : to.check(to.compressor_, archive_write_data(to.compressor_, data, size));
    return to.stored_ ? static_cast<la_ssize_t>(size) : -1;
  };
  return check(writer, archive_write_open(writer, this, nullptr, pass_on, nullptr));
}

RescueArchive::~RescueArchive() {
  // Without an error, libarchive would first pad a member that was cut short, however large.
  stored_ = Error{ECANCELED, "abandoned"};
  for (archive* writer : {gnu_, pax_, compressor_}) archive_write_free(writer);
}

Status RescueArchive::check(archive* writer, long returned) const {
  TRY(stored_);
  if (returned >= 0) return {};
  const char* why = archive_error_string(writer);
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

Status RescueArchive::begin(Member member) {
  member.holes = holes_for_tar(member);
  uint64_t cost = member.size;
  if (can_be_sparse(member))
    for (const ByteRange& hole : member.holes) cost -= hole.length - hole.length / kHoleDiscount;
  if (cost > options_.max_content - content_)
    return Error{EFBIG, "it holds over " + std::to_string(options_.max_content) + " bytes"};
  content_ += cost;

  TRY(check(current_, archive_write_finish_entry(current_)));
  current_ = can_be_sparse(member) ? pax_ : gnu_;
  return check(current_, archive_write_header(current_, entry_for(member).get()));
}

Status RescueArchive::write(std::string_view data) {
  if (data.empty()) return {};
  return check(current_, archive_write_data(current_, data.data(), data.size()));
}

// libarchive wants to be handed a hole's zeros. Those of a sparse member it drops unread.
Status RescueArchive::skip(uint64_t length) {
  static const std::string kZeros(1 << 20, '\0');
  for (uint64_t done = 0; done < length; done += kZeros.size())
    TRY(write(std::string_view(kZeros).substr(0, length - done)));
  return {};
}

Result<uint64_t> RescueArchive::publish() {
  TRY(check(current_, archive_write_close(current_)));
  TRY(check(compressor_, archive_write_close(compressor_)));
  TRY(file_->publish(AtomicFile::kDurable));
  return size_;
}

}  // namespace hermitfs
