#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/mutex.h"
#include "base/process.h"
#include "base/unix_socket.h"
#include "wire/channel.h"

namespace hermitfs {

// Runs `program` with sockets as its stdin and stdout. It is started from a thread that lasts as
// long as the channel, because PR_SET_PDEATHSIG fires when the parent *thread* ends.
Result<std::unique_ptr<Channel>> open_process_channel(const Program& program);

// The end of what a program wrote to stderr, however much that was. For any thread.
class StderrTail {
 public:
  void add(std::string_view bytes);
  std::string text() const;

 private:
  mutable Mutex mutex_;
  std::string tail_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
