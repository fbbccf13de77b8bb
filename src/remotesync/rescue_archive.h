#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/atomic_file.h"
#include "base/blocks.h"
#include "remotesync/rescue.h"

struct archive;

namespace hermitfs {

// A tar.zst being written, within the bounds of its options. Nothing in it has an owner, a set-id
// bit or write permission for others.
class RescueArchive {
 public:
  struct Member {
    std::string name;
    uint32_t mode = 0;  // of a folder, a regular file or a symlink
    int64_t mtime_ns = 0;
    uint64_t size = 0;  // of a file; zeros make up for what is never written
    std::string target;
    std::vector<ByteRange> holes;  // in order; what is written to them is dropped
  };

  static Result<std::unique_ptr<RescueArchive>> create(const RescueOptions& options);
  ~RescueArchive();

  Status begin(Member member);
  Status write(std::string_view data);
  // Writes zeros.
  Status skip(uint64_t length);
  // Returns its size, once it is on the disk under its name.
  Result<uint64_t> publish();

 private:
  explicit RescueArchive(const RescueOptions& options) : options_(options) {}
  Status check(archive* writer, long returned) const;
  Status open(archive* writer, int (*set_format)(archive*));
  Status store(std::string_view compressed);

  const RescueOptions& options_;
  std::unique_ptr<AtomicFile> file_;
  // libarchive stores holes only in pax's format, which wants names in UTF-8, while GNU's takes
  // them as bytes. A tar may mix the two, so a writer for each feeds the one compressor.
  archive* compressor_ = nullptr;
  archive* gnu_ = nullptr;
  archive* pax_ = nullptr;
  archive* current_ = nullptr;  // the one that has the latest member
  Status stored_;               // why libarchive's last write failed
  uint64_t content_ = 0;
  uint64_t size_ = 0;
};

}  // namespace hermitfs
