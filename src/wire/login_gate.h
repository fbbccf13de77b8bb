#pragma once

#include <condition_variable>
#include <memory>
#include <optional>

#include "base/clock.h"
#include "base/mutex.h"
#include "wire/channel.h"

namespace hermitfs {

// A dial's error when the server refused the login, which a person might get through.
inline constexpr int kLoginRefused = EKEYREJECTED;
// Likewise, for a mount that is set up never to ask anybody.
inline constexpr int kUnattendedLoginRefused = EKEYEXPIRED;

// Stands between a Link and its Dialer, and stops dialling after two refused logins. A reconnect
// cannot ask for a passphrase, and more refusals could get the user locked out. The Link then stays
// down until offer() brings a channel that was opened where the user could be asked.
class LoginGate {
 public:
  // Nobody will log an unattended mount in again, so that one tries once in each `slow_retry`.
  explicit LoginGate(Dialer dial, Clock::duration slow_retry = 5min)
      : dial_(std::move(dial)), slow_retry_(slow_retry) {}

  // The Link's Dialer. While dialling is stopped, it waits, and its error is kLoginRefused.
  Result<std::unique_ptr<Channel>> dial(const std::stop_token& stop);

  bool needs_login() const;
  // For the Link's next connection. EALREADY unless needs_login().
  Status offer(std::unique_ptr<Channel> channel);

 private:
  Error count_refusal(const Error& refusal) REQUIRES(mutex_);

  const Dialer dial_;
  const Clock::duration slow_retry_;

  mutable Mutex mutex_;
  std::condition_variable offered_;
  int refusals_ GUARDED_BY(mutex_) = 0;  // since the last login
  std::optional<Error> stopped_ GUARDED_BY(mutex_);
  Clock::time_point retry_at_ GUARDED_BY(mutex_);  // while stopped
  std::unique_ptr<Channel> channel_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
