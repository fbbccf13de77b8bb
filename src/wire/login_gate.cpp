#include "wire/login_gate.h"

#include <string>
#include <utility>

#include "base/interrupt.h"

namespace hermitfs {
namespace {

constexpr int kMaxRefusedLogins = 2;

}  // namespace

Result<std::unique_ptr<Channel>> LoginGate::dial(const std::stop_token& stop) {
  Lock lock(mutex_);
  if (stopped_) {
    const InterruptScope scope([&] { return stop.stop_requested(); });
    const Status waited = wait_until(offered_, lock, [this]() REQUIRES(mutex_) {
      return !stopped_ || Clock::now() >= retry_at_;
    });
    if (!waited && stopped_) return *stopped_;
  }
  if (channel_) return std::move(channel_);
  lock.unlock();

  Result<std::unique_ptr<Channel>> channel = dial_(stop);
  lock.lock();
  if (channel.code() == kLoginRefused || channel.code() == kUnattendedLoginRefused)
    return count_refusal(channel.error());
  if (channel) {
    refusals_ = 0;
    stopped_.reset();
    channel_.reset();  // offered during a slow retry, and not needed after all
  }
  return channel;
}

Error LoginGate::count_refusal(const Error& refusal) {
  if (++refusals_ < kMaxRefusedLogins) return {EACCES, refusal.message};
  const bool unattended = refusal.code == kUnattendedLoginRefused;
  retry_at_ = unattended ? Clock::now() + slow_retry_ : Clock::time_point::max();
  const std::string policy =
      unattended ? "now tries only every " + std::to_string(slow_retry_ / 1min) + " minutes"
                 : "has stopped trying";
  stopped_ = {kLoginRefused, refusal.message + ". After two refused logins hermitfs " + policy +
                                 "; run the same `hermitfs mount` command to log in again"};
  return *stopped_;
}

bool LoginGate::needs_login() const {
  const Lock lock(mutex_);
  return stopped_.has_value();
}

Status LoginGate::offer(std::unique_ptr<Channel> channel) {
  const Lock lock(mutex_);
  if (!stopped_) return Error{EALREADY, "the mount has been logged in again meanwhile"};
  refusals_ = 0;
  stopped_.reset();
  channel_ = std::move(channel);
  offered_.notify_all();
  return {};
}

}  // namespace hermitfs
