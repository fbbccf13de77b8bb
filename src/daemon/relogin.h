#pragma once

// Logging a live mount in again, after its LoginGate has stopped dialling. The daemon has no
// terminal to ask on, so a second `hermitfs mount` dials, and lends the daemon its channel. That
// process stays behind as the parent of ssh, until the daemon is done with the channel.

#include <memory>
#include <string>

#include "backends/backend.h"
#include "daemon/mount_client.h"
#include "daemon/mount_request.h"
#include "wire/link.h"
#include "wire/login_gate.h"

namespace hermitfs {
namespace ctl {

// The channel's descriptors follow. Answered once the link is up.
struct LendChannel {
  static constexpr std::string_view kName = "lend-channel";
  using Reply = Done;
  std::string agents;  // agents_fingerprint(), since both ends of a link must be of one build
  HERMITFS_FIELDS(agents)
};

}  // namespace ctl

// The daemon's half.
Status borrow_channel(const ctl::LendChannel& request, ControlConnection& lender, LoginGate& gate,
                      const Link& link);

// The half in `hermitfs mount`.
class Relogin {
 public:
  // Null unless this user has the same source mounted there, and that mount needs a login.
  static std::unique_ptr<Relogin> find(const MountRequest& request, ProgressSink& user);

  // Dials, which may ask the user, and returns once the mount works again.
  Status log_in(ProgressSink& user);
  // Readable once the daemon is done with the channel, or has ended.
  int returned_fd() const { return returned_.get(); }
  const std::string& log_path() const { return log_path_; }

 private:
  Relogin(MountClient mount, const Settings& settings, std::string log_path);

  const MountClient mount_;
  const std::string log_path_;
  const std::unique_ptr<Backend> backend_;
  std::unique_ptr<Channel> channel_;
  UniqueFd returned_;
};

}  // namespace hermitfs
