#include "daemon/mount_state_folder.h"

#include <fcntl.h>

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

}  // namespace

Result<MountStateFolder> MountStateFolder::lock(const std::string& mountpoint, ProgressSink& user) {
  std::string folder = TRY(state_home("mountpoints/" + sha256_hex(mountpoint).substr(0, 16)));
  UniqueFd folder_lock = TRY(open_locked(folder, O_RDONLY | O_DIRECTORY, [&] {
    user.progress({.label = "Waiting for another `hermitfs mount` of this folder"});
    return InterruptScope::check();
  }));
  return MountStateFolder(std::move(folder), std::move(folder_lock));
}

Result<std::string> MountStateFolder::claim_key() {
  const std::string path = folder_ + kKeyFile;
  const auto give_up = [] { return Error{EWOULDBLOCK}; };
  Result<UniqueFd> file = UniqueFd();
  while ((file = open_locked(path, O_RDWR | O_CREAT, give_up)).code() == EWOULDBLOCK)
    TRY(check_call(::unlink(path.c_str()), printable(path)));
  key_ = TRY(std::move(file));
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
