#include "daemon/mount_state_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <thread>

#include "base/crypto.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"

namespace hermitfs {
namespace {

constexpr size_t kKeyLength = 32;
// The name carries the format's version. The file holds random bytes, in hexadecimal.
constexpr const char* kKeyFile = "/key-v1";

// False if another process has it.
Result<bool> try_flock(const UniqueFd& fd, const std::string& what) {
  if (::flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  return os_error(printable(what));
}

Result<UniqueFd> open_key_file(const std::string& path) {
  return own_fd(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), printable(path));
}

}  // namespace

Result<MountStateFolder> MountStateFolder::lock(const std::string& mountpoint, ProgressSink& user) {
  std::string folder = TRY(state_home("mountpoints/" + sha256_hex(mountpoint).substr(0, 16)));
  UniqueFd folder_lock =
      TRY(own_fd(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), printable(folder)));
  while (!TRY(try_flock(folder_lock, folder))) {
    user.progress({.label = "Waiting for another `hermitfs mount` of this folder"});
    TRY(InterruptScope::check());
    std::this_thread::sleep_for(50ms);
  }
  return MountStateFolder(std::move(folder), std::move(folder_lock));
}

Result<std::string> MountStateFolder::claim_key() {
  const std::string path = folder_ + kKeyFile;
  for (key_ = TRY(open_key_file(path)); !TRY(try_flock(key_, path));
       key_ = TRY(open_key_file(path)))
    TRY(check_call(::unlink(path.c_str()), printable(path)));
  std::string secret = TRY(read_at(key_.get(), 0, kKeyLength));
  if (secret.size() != kKeyLength) {
    secret = random_hex(kKeyLength / 2);
    if (const Status stored = write_at(key_.get(), 0, secret); !stored)
      return stored.error().within(printable(path));
  }
  // The boot id is mixed in, since machines cloned from one image have the same file.
  const std::string boot = TRY(read_boot_id());
  return sha256_hex(secret + boot).substr(0, kKeyLength);
}

}  // namespace hermitfs
