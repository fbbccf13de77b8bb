#include "daemon/relogin.h"

#include <nlohmann/json.hpp>
#include <thread>
#include <vector>

#include "base/interrupt.h"
#include "base/process.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "transport/bootstrap.h"
#include "wire/control_messages.h"

namespace hermitfs {
namespace {

// The channel's two, and the end of a pipe whose closing tells the lender that it is returned.
constexpr size_t kLentDescriptors = 3;

class BorrowedChannel final : public Channel {
 public:
  explicit BorrowedChannel(std::vector<UniqueFd> lent)
      : read_(std::move(lent[0])),
        write_(std::move(lent[1])),
        loan_(std::make_shared<UniqueFd>(std::move(lent[2]))) {}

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
  ReceivedDescriptors lent = TRY(receive_descriptors(lender.fd()));
  if (lent.descriptors.size() != kLentDescriptors)
    return Error{EPROTO, "the new connection did not reach the mount's daemon"};
  auto channel = std::make_unique<BorrowedChannel>(std::move(lent.descriptors));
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
  TRY(send_descriptors(daemon->fd(), 0,
                       {channel_->read_fd(), channel_->write_fd(), loan.write.get()}));
  return daemon->await_reply<ctl::LendChannel::Reply>(user);
}

}  // namespace hermitfs
