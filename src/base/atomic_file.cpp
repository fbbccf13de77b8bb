#include "base/atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cstdlib>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr std::string_view kPartialPrefix = ".hermitfs-partial-";

void remove_abandoned_partials(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry(folder, ignored), end; entry != end;
       entry.increment(ignored)) {
    if (!entry->path().filename().native().starts_with(kPartialPrefix)) continue;
    const UniqueFd fd(::open(entry->path().c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
    // An empty one may be so new that it is not yet locked.
    if (fd && ::lseek(fd.get(), 0, SEEK_END) > 0 && ::flock(fd.get(), LOCK_EX | LOCK_NB) == 0)
      ::unlink(entry->path().c_str());
  }
}

}  // namespace

Result<std::unique_ptr<AtomicFile>> AtomicFile::create(const std::filesystem::path& path) {
  remove_abandoned_partials(path.parent_path());
  std::string temporary = (path.parent_path() / kPartialPrefix).native() + "XXXXXX";
  UniqueFd fd = TRY(
      own_fd(::mkostemp(temporary.data(), O_CLOEXEC), "cannot write " + printable(path.native())));
  ::flock(fd.get(), LOCK_EX);
  std::unique_ptr<AtomicFile> file(new AtomicFile);
  file->path_ = path;
  file->temporary_ = std::move(temporary);
  file->fd_ = std::move(fd);
  return file;
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

Status AtomicFile::publish(Durability durability) {
  const std::string what = printable(path_.native());
  if (durability == kDurable) TRY(check_call(::fsync(fd()), what));
  TRY(check_call(::rename(temporary_.c_str(), path_.c_str()), what));
  temporary_.clear();
  if (durability != kDurable) return {};
  const UniqueFd folder =
      TRY(own_fd(::open((path_.parent_path() / ".").c_str(), O_RDONLY | O_CLOEXEC), what));
  return check_call(::fsync(folder.get()), what);
}

Status write_atomically(const std::string& path, std::string_view bytes,
                        AtomicFile::Durability durability) {
  const auto file = TRY(AtomicFile::create(path));
  TRY(write_all(file->fd(), bytes));
  return file->publish(durability);
}

}  // namespace hermitfs
