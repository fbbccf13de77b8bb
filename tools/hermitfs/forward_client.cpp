#include "forward_client.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <csignal>
#include <optional>

#include "base/text.h"
#include "command.h"

namespace hermitfs {
namespace {

constexpr int kForwardStopTimeoutMs = 500;

std::optional<uint16_t> parse_port_number(std::string_view digits) {
  const std::optional<uint64_t> number = parse_number(digits);
  if (!number || *number > UINT16_MAX) return std::nullopt;
  return static_cast<uint16_t>(*number);
}

}  // namespace

Result<std::vector<PortPair>> parse_port_pairs(const std::vector<std::string>& words) {
  std::vector<PortPair> pairs;
  for (const std::string_view word : words) {
    const size_t colon = word.find(':');
    const std::optional<uint16_t> local = parse_port_number(word.substr(0, colon));
    const std::optional<uint16_t> remote =
        colon == std::string_view::npos ? local : parse_port_number(word.substr(colon + 1));
    if (!local || !remote || *remote == 0)
      return usage_error(fmt::format(
          "'{}' is not [LOCAL:]PORT. Both are numbers from 1 to 65535, and LOCAL may be 0 for a "
          "free port. No host is named, since both ends are on loopback",
          printable(word)));
    pairs.push_back({*local, *remote});
  }
  return pairs;
}

std::string describe_forward(const PortPair& numbers) {
  return fmt::format("localhost:{} -> sandbox:{}", numbers.local, numbers.remote);
}

Result<std::unique_ptr<ForwardClient>> ForwardClient::open(const MountClient& mount,
                                                           const ctl::Forward& request) {
  std::unique_ptr<ControlConnection> daemon = TRY(mount.connect());
  std::unique_ptr<ForwardClient> client(new ForwardClient(std::move(daemon)));
  TRY(client->daemon_->send(request));
  client->ports_ = TRY(client->daemon_->await_reply<std::vector<PortPair>>(*client));

  // The thread blocks every signal, so that none slips past a SignalQueue that is opened later.
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  client->thread_ = std::thread([self = client.get()] {
    self->outcome_ = self->daemon_->await_reply<ctl::Forward::Reply>(*self);
    self->ended_.notify();
  });
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return client;
}

ForwardClient::~ForwardClient() {
  if (!thread_.joinable()) return;
  ::shutdown(daemon_->fd(), SHUT_WR);
  poll_fd(ended_.fd(), POLLIN, kForwardStopTimeoutMs);
  ::shutdown(daemon_->fd(), SHUT_RD);
  thread_.join();
}

Status ForwardClient::outcome() {
  thread_.join();
  return outcome_;
}

void ForwardClient::notice(const std::string& text) {
  console_.notice(text);
  // Under `exec --pty` the terminal is raw, and a newline alone leaves the cursor's column.
  if (::isatty(STDERR_FILENO) != 0) (void)write_all(STDERR_FILENO, "\r");
}

Result<std::unique_ptr<ForwardClient>> forward_beside_command(const MountClient& mount,
                                                              const std::vector<PortPair>& ports) {
  if (ports.empty()) return nullptr;
  std::unique_ptr<ForwardClient> client = TRY(ForwardClient::open(mount, {ports, true}));
  for (const PortPair& numbers : client->ports()) Console().notice(describe_forward(numbers));
  return client;
}

}  // namespace hermitfs
