#include <fmt/core.h>
#include <poll.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "commands.h"
#include "daemon/signals.h"
#include "forward_client.h"

namespace hermitfs {
namespace {

// Whether the first of `words` is meant as DIR. A folder with a number for a name needs "./".
bool starts_with_folder(const std::vector<std::string>& words) {
  const std::string& first = words.front();
  if (first.find('/') != std::string::npos) return true;
  return words.size() > 1 && first.find(':') == std::string::npos &&
         first.find_first_not_of("0123456789") != std::string::npos;
}

class ForwardCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.examples({{"forward ~/work 3000", "Reach the sandbox's port 3000 as localhost:3000"},
                        {"forward 8080:80 0:5432", "Choose the local port, or take any free one"}});
    arguments.operands("[DIR] [LOCAL:]PORT", words_,
                       "A folder inside a mount (default: the current one), and the ports");
  }

  Result<int> run() override {
    std::string folder = ".";
    if (starts_with_folder(words_)) {
      folder = words_.front();
      words_.erase(words_.begin());
    }
    if (words_.empty()) return usage_error("PORT is required");
    const ctl::Forward request{TRY(parse_port_pairs(words_))};
    const MountClient mount = TRY(find_mount(folder));
    // The current folder may be in the mount, and this process should not be what keeps it busy.
    TRY(check_call(::chdir("/"), "/"));

    const std::unique_ptr<ForwardClient> client = TRY(ForwardClient::open(mount, request));
    const SignalQueue signals = TRY(SignalQueue::open({SIGHUP, SIGINT, SIGTERM}));
    for (const PortPair& numbers : client->ports()) fmt::print("{}\n", describe_forward(numbers));
    std::fflush(stdout);

    std::array<pollfd, 2> events{{{signals.fd(), POLLIN, 0}, {client->ended_fd(), POLLIN, 0}}};
    TEMP_FAILURE_RETRY(::poll(events.data(), events.size(), -1));
    if (signals.pending()) return 0;
    TRY(client->outcome());
    Console().notice("the mount has ended, and the forward with it");
    return 0;
  }

 private:
  std::vector<std::string> words_;
};

}  // namespace

std::unique_ptr<Command> make_forward_command() { return std::make_unique<ForwardCommand>(); }

}  // namespace hermitfs
