#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "base/process.h"
#include "wire/channel.h"

namespace hermitfs {

// Runs `program` with sockets as its stdin and stdout. Its parent is a thread that lasts as long
// as the channel, so it may ask to die with its parent.
Result<std::unique_ptr<Channel>> open_process_channel(const Program& program);

struct SocketPair {
  static Result<SocketPair> open();
  UniqueFd near;
  UniqueFd far;
};

// The end of what a program wrote to stderr, however much that was. For any thread.
class StderrTail {
 public:
  void add(std::string_view bytes);
  std::string text() const;

 private:
  mutable std::mutex mutex_;
  std::string tail_;
};

}  // namespace hermitfs
