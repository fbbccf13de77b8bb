#include "fs/caller.h"

#include <csignal>
#include <string>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs {

// Not /proc/PID/stat: reading that waits for an exec, which may be waiting for us.
bool is_told_to_stop(pid_t thread) {
  if (thread == 0) return false;  // the kernel, or another PID namespace
  const auto status = read_file("/proc/" + std::to_string(thread) + "/status", 1 << 20);
  // A live thread's status can be out of reach too: under hidepid, or with no descriptor left.
  if (!status) return ::kill(thread, 0) != 0 && errno == ESRCH;
  const auto signals = [&](const std::string& key) -> uint64_t {
    const size_t at = status->find('\n' + key + ':');
    return at == std::string::npos ? 0 : leading_number(&(*status)[at + key.size() + 3], 16);
  };
  uint64_t stopping = 0;
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM})
    stopping |= uint64_t{1} << (signal - 1);
  return ((signals("SigPnd") | signals("ShdPnd")) & ~signals("SigBlk") & stopping) != 0;
}

}  // namespace hermitfs
