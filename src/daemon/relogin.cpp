#include "daemon/relogin.h"

#include <sys/socket.h>

#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/interrupt.h"
#include "base/process.h"
#include "base/text.h"
#include "transport/bootstrap.h"
#include "wire/control_messages.h"

namespace hermitfs {
namespace {

// The channel's two, and the end of a pipe whose closing tells the lender that it is returned.
using LentDescriptors = std::array<int, 3>;

// One byte with descriptors attached, for sendmsg(2) and recvmsg(2).
struct DescriptorMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(LentDescriptors))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

Status send_descriptors(int socket, const LentDescriptors& descriptors) {
  DescriptorMessage message;
  cmsghdr* attached = CMSG_FIRSTHDR(&message.header);
  attached->cmsg_len = CMSG_LEN(sizeof descriptors);
  attached->cmsg_level = SOL_SOCKET;
  attached->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(attached), descriptors.data(), sizeof descriptors);
  return check_call(::sendmsg(socket, &message.header, 0), "the control socket");
}

Result<LentDescriptors> receive_descriptors(int socket) {
  DescriptorMessage message;
  TRY(check_call(::recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC), "the control socket"));
  LentDescriptors descriptors{};
  const cmsghdr* attached = CMSG_FIRSTHDR(&message.header);
  if (!attached || attached->cmsg_len != CMSG_LEN(sizeof descriptors))
    return Error{EPROTO, "the new connection did not reach the mount's daemon"};
  std::memcpy(descriptors.data(), CMSG_DATA(attached), sizeof descriptors);
  return descriptors;
}

class BorrowedChannel final : public Channel {
 public:
  explicit BorrowedChannel(const LentDescriptors& lent)
      : read_(lent[0]), write_(lent[1]), loan_(std::make_shared<UniqueFd>(lent[2])) {}

  int read_fd() const override { return read_.get(); }
  int write_fd() const override { return write_.get(); }
  // Expires with the channel.
  std::weak_ptr<void> lifetime() const { return loan_; }

 private:
  UniqueFd read_;
  UniqueFd write_;
  std::shared_ptr<UniqueFd> loan_;
};

}  // namespace

Status borrow_channel(const ctl::LendChannel& request, ControlConnection& lender, LoginGate& gate,
                      const Link& link) {
  const LentDescriptors lent = TRY(receive_descriptors(lender.fd()));
  auto channel = std::make_unique<BorrowedChannel>(lent);
  if (request.agents != TRY(agents_fingerprint()))
    return Error{EPROTO, "another version of hermitfs made this mount; unmount and mount it again"};
  const std::weak_ptr<void> lifetime = channel->lifetime();
  TRY(gate.offer(std::move(channel)));
  for (bool dropped = false; link.connection() == 0; dropped = lifetime.expired()) {
    if (dropped)
      return Error{EIO,
                   "the login succeeded, but the mount is still down; `hermitfs status` says why"};
    TRY(InterruptScope::check());
    std::this_thread::sleep_for(10ms);
  }
  return {};
}

Relogin::Relogin(MountClient mount, const Settings& settings, std::string log_path)
    : mount_(std::move(mount)),
      log_path_(std::move(log_path)),
      backend_(Backend::create(settings)) {}

// Whatever is wrong with the mountpoint otherwise, an ordinary mount will say.
std::unique_ptr<Relogin> Relogin::find(const MountRequest& request, ProgressSink& user) {
  if (!request.settings.backend->traits.may_prompt) return nullptr;
  Result<MountClient> mount = find_mount(request.mountpoint);
  const Result<std::string> report = mount ? mount->call(ctl::GetStatus{}, user) : mount.error();
  if (!report) return nullptr;
  const nlohmann::json status = nlohmann::json::parse(*report);
  if (!status.at("link").value("needs_login", false) ||
      status.at("source").get<std::string>() != printable(request.settings.source()))
    return nullptr;
  return std::unique_ptr<Relogin>(
      new Relogin(std::move(*mount), request.settings, status.at("log").get<std::string>()));
}

Status Relogin::log_in(ProgressSink& user) {
  channel_ = TRY(backend_->link_options({}, "").dial({}));
  Pipe loan = TRY(Pipe::open());
  returned_ = std::move(loan.read);
  const std::unique_ptr<ControlConnection> daemon = TRY(mount_.connect());
  TRY(daemon->send(ctl::LendChannel{TRY(agents_fingerprint())}));
  TRY(send_descriptors(daemon->fd(),
                       {channel_->read_fd(), channel_->write_fd(), loan.write.get()}));
  return daemon->await_reply<ctl::LendChannel::Reply>(user);
}

}  // namespace hermitfs
