#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>

#include "base/result.h"

namespace hermitfs {

// The agent prints this before anything else. What a profile printed earlier is noise.
inline constexpr std::string_view kAgentMarker = "\n<hermitfs-agent>\n";

// A byte stream to a running agent, read up to just after kAgentMarker. The destructor ends the
// process or session behind it, promptly even if the link is frozen.
class Channel {
 public:
  virtual ~Channel() = default;

  // Both may be the same socket. The Link makes them non-blocking.
  virtual int read_fd() const = 0;
  virtual int write_fd() const = 0;
  // The last output on stderr of the program that carried the stream, as printable text.
  virtual std::string stderr_tail() { return {}; }
};

// Starts an agent in the sandbox. It runs on a thread that ends afterwards, and must give up soon
// after a stop is requested.
using Dialer = std::function<Result<std::unique_ptr<Channel>>(std::stop_token)>;

}  // namespace hermitfs
