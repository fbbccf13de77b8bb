// The Link's own thread, which dials and runs one connection after another, and the queue of
// requests that it shares with the callers in link.cpp.

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <future>

#include "base/text.h"
#include "wire/link.h"
#include "wire/login_gate.h"

namespace hermitfs {
namespace {

constexpr auto kIdlePingPeriod = 10s;
constexpr auto kBusyPingPeriod = 2s;
constexpr auto kMaxBackoff = 5s;
constexpr size_t kMaxFailureText = 4096;
// A batch leaves this long after the previous write, or once it has this size.
constexpr auto kBatchPeriod = 2ms;
constexpr size_t kFullBatch = 64 << 10;

Error link_closed() { return {ENOTCONN, "the mount is closing"}; }

Error timed_out(std::string_view what, Clock::duration after) {
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(after).count();
  return {ETIMEDOUT, std::string(what) + " for " + std::to_string(seconds) + " s"};
}

}  // namespace

void Link::run() {
  for (;;) {
    {
      Lock lock(mutex_);
      while (!closing_ && status_.state == State::kResting) changed_.wait(lock);
      if (closing_) break;
    }
    auto channel = dial();
    const Status ended = channel ? run_connection(**channel) : channel.error();
    if (channel) channel->reset();
    if (ended)
      sleep_until(Clock::now() + options_.rest_gap);
    else
      back_off(ended.error());
  }
  // If the first connection failed, its error must stay for open() to return.
  Lock lock(mutex_);
  if (!ever_up_ && !failure_.message.empty()) return;
  lock.unlock();
  go_down(link_closed());
}

Result<std::unique_ptr<Channel>> Link::dial() {
  std::stop_source stop;
  auto attempt = std::async(std::launch::async, options_.dial, stop.get_token());
  const auto started = Clock::now();
  while (attempt.wait_for(50ms) != std::future_status::ready) {
    check_connect_timeout();
    // The first attempt may be asking the user for a passphrase.
    const Lock lock(mutex_);
    if (closing_ || (ever_up_ && Clock::now() - started > 4 * options_.connect_timeout))
      stop.request_stop();
  }
  return attempt.get();
}

// A success means that the connection was closed on purpose.
Status Link::run_connection(Channel& channel) {
  Status ended = handshake(channel);
  while (ended) {
    const auto next = run_timers();
    if (next && *next == Clock::time_point()) {
      say_goodbye(channel);
      break;
    }
    ended = next ? poll_once(channel, *next) : next.error();
  }
  end_connection();
  if (ended.code() != ECONNRESET) return ended;
  const std::string stderr_tail = channel.stderr_tail();
  return stderr_tail.empty() ? ended
                             : Error{ECONNRESET, ended.error().message + ": " + stderr_tail};
}

Status Link::handshake(const Channel& channel) {
  for (const int fd : {channel.read_fd(), channel.write_fd()}) {
    set_nonblocking(fd);
    ::fcntl(fd, F_SETPIPE_SZ, 2 * kPieceSize);
  }
  reader_ = {};
  opened_at_ = Clock::now();
  const auto welcomed = std::make_shared<std::optional<Status>>();
  {
    const Lock lock(mutex_);
    output_ = channel.write_fd();
    forced_disconnect_.reset();
    status_.round_trip_time = {};
    const msg::Hello hello{.mount_key = options_.mount_key,
                           .incarnation = incarnation_,
                           .connection = ++status_.connections,
                           .root = options_.root,
                           .compress = options_.compress,
                           .last_serial = last_serial_};
    send_internal(msg::Hello::kMethod, encode(hello), [this, welcomed](auto payload) {
      *welcomed = [&]() -> Status { return on_welcome(TRY(decode<msg::Welcome>(TRY(payload)))); }();
      return Status();
    });
  }
  while (!*welcomed) {
    if (Clock::now() - opened_at_ > options_.silence_timeout)
      return timed_out("the agent did not answer", options_.silence_timeout);
    check_connect_timeout();
    TRY(poll_once(channel, Clock::now() + 100ms));
    const Lock lock(mutex_);
    if (closing_) return link_closed();
  }
  return **welcomed;
}

Status Link::on_welcome(msg::Welcome new_welcome) {
  if (new_welcome.root && !new_welcome.root->attr.is_folder())
    return Error{EPROTO, "the root is not a folder"};
  Lock lock(mutex_);
  if (welcome_.root && (!new_welcome.root || new_welcome.root->attr.id != welcome_.root->attr.id)) {
    const Error replaced{ESTALE,
                         "the remote folder was replaced or removed; unmount it, and "
                         "mount again to use the new one"};
    if (!options_.accept_new_root) return replaced;
    lock.unlock();
    fail_requests(replaced, [](const Pending&) { return true; });
    lock.lock();
  }
  constexpr int64_t kSaneClock = INT64_MAX / 2;
  clock_offset_ns_ = std::clamp<int64_t>(new_welcome.clock_ns, 0, kSaneClock) - wall_clock_ns() +
                     std::chrono::nanoseconds(status_.round_trip_time).count() / 2;
  welcome_ = std::move(new_welcome);
  status_.state = State::kUp;
  ever_up_ = true;
  last_used_ = Clock::now();
  transmit();
  changed_.notify_all();
  spdlog::debug("connection {} is up", status_.connections);
  const std::vector<std::function<void()>> listeners = connect_listeners_;
  lock.unlock();
  for (const auto& listener : listeners) listener();
  return {};
}

// Moves bytes both ways, waiting no later than `until`.
Status Link::poll_once(const Channel& channel, Clock::time_point until) {
  Lock lock(mutex_);
  if (batch_due_ && *batch_due_ <= Clock::now()) flush();
  until = std::min(until, batch_due_.value_or(until));
  std::array<pollfd, 3> polled = {{{channel.read_fd(), POLLIN, 0},
                                   {writer_.queued() > 0 && !batch_due_ ? output_ : -1, POLLOUT, 0},
                                   {wakeup_.fd(), POLLIN, 0}}};
  lock.unlock();
  const auto wait = std::chrono::ceil<std::chrono::milliseconds>(until - Clock::now());
  ::poll(polled.data(), polled.size(), std::max(0, static_cast<int>(wait.count())));
  if (polled[2].revents != 0) wakeup_.clear();
  const size_t received = polled[0].revents != 0 ? TRY(reader_.fill(channel.read_fd())) : 0;

  lock.lock();
  status_.bytes_received += received;
  if (received > 0) quiet_since_ = Clock::now();
  if (polled[1].revents != 0) status_.bytes_sent += TRY(writer_.flush(output_));
  lock.unlock();
  while (const std::optional<Frame> frame = TRY(reader_.next()))
    if (const Status handled = dispatch(*frame); !handled)
      return Error{EPROTO, handled.error().message};
  return {};
}

Status Link::dispatch(const Frame& frame) {
  Lock lock(mutex_);
  if (frame.kind == Frame::Kind::kEvent) {
    if (frame.method == msg::Heartbeat::kMethod) return {};
    const auto found = handlers_.find(frame.method);
    if (found == handlers_.end()) return Error{EPROTO, "an event is of no known kind"};
    const auto handler = found->second;
    lock.unlock();
    return handler(frame.payload);
  }

  const auto found = requests_.find(frame.id);
  if (frame.kind == Frame::Kind::kRequest) return Error{EPROTO, "the agent made a request"};
  if (found == requests_.end() || found->second.sent_on != status_.connections)
    return Error{EPROTO, "a reply answers no request"};
  // An agent that answered without reading would free the window again and again, and our unsent
  // requests would fill the memory.
  if (found->second.ends_at > writer_.flushed())
    return Error{EPROTO, "a reply came before its request was sent"};
  std::optional<msg::Failure> failed;
  if (frame.kind == Frame::Kind::kFailure) failed = TRY(decode<msg::Failure>(frame.payload));
  const Pending request = std::move(requests_.extract(found).mapped());
  --unanswered_;
  const Clock::duration took = Clock::now() - request.sent_at;
  if (status_.round_trip_time == Clock::duration() || took < status_.round_trip_time)
    status_.round_trip_time = took;
  if (request.method != msg::Hello::kMethod) backoff_ = {};
  lock.unlock();

  if (!failed) return request.done(frame.payload);
  // The code may reach the kernel, which accepts only real errnos. ENOSYS would disable that FUSE
  // call for good, and EINTR would make callers retry forever.
  const bool usable = failed->code > 0 && failed->code <= EHWPOISON && failed->code != ENOSYS &&
                      failed->code != EINTR;
  return request.done(
      Error{usable ? failed->code : EIO, printable(failed->message.substr(0, kMaxFailureText))});
}

// Sends pings and checks deadlines. Returns when to run again, or zero if the connection is to be
// closed on purpose.
Result<Clock::time_point> Link::run_timers() {
  const Lock lock(mutex_);
  const auto now = Clock::now();
  if (forced_disconnect_) return *forced_disconnect_;
  if (closing_ || should_rest(now)) {
    wanted_since_ = now;
    status_.state = requests_.empty() ? State::kResting : State::kConnecting;
    return Clock::time_point();
  }
  if (unanswered_ > 0 && now - quiet_since_ > options_.silence_timeout)
    return timed_out("the sandbox did not answer", options_.silence_timeout);
  if (now - deadlines_checked_ > 1s) {
    deadlines_checked_ = now;
    for (const auto& [id, request] : requests_)
      if (request.sent_on != 0 && now - request.sent_at > request.options.deadline)
        return timed_out("the agent left a request unanswered", request.options.deadline);
  }
  const Clock::duration period =
      unanswered_ > 0 ? std::min<Clock::duration>(kBusyPingPeriod, options_.silence_timeout / 4)
                      : kIdlePingPeriod;
  if (now - last_sent_ >= period)
    send_internal(msg::Ping::kMethod, {}, [](auto) { return Status(); });
  const bool has_deadlines = unanswered_ > 0 || options_.linger != Clock::duration();
  // A request sent meanwhile does not wake this thread, so it must not sleep for a whole timeout.
  return has_deadlines ? now + 200ms
                       : std::min(last_sent_ + period, now + options_.silence_timeout / 3);
}

bool Link::should_rest(Clock::time_point now) {
  const auto past = [now](Clock::time_point since, Clock::duration limit) {
    return limit != Clock::duration() && now - since > limit;
  };
  if (holds_ > 0 || (unanswered_ > 0 && requests_.rbegin()->second.method != msg::Ping::kMethod))
    last_used_ = now;
  draining_ =
      holds_ == 0 && (past(last_used_, options_.linger) || past(opened_at_, options_.max_open));
  if (!draining_) transmit();
  return draining_ && unanswered_ == 0;
}

void Link::say_goodbye(const Channel& channel) {
  Lock lock(mutex_);
  const auto until =
      Clock::now() + 200ms + std::min<Clock::duration>(2 * status_.round_trip_time, 1s);
  const auto answered = std::make_shared<bool>();
  send_internal(msg::Goodbye::kMethod, {}, [answered](auto) { return *answered = true, Status(); });
  lock.unlock();
  while (!*answered && Clock::now() < until)
    if (!poll_once(channel, until)) break;
}

void Link::end_connection() {
  Lock lock(mutex_);
  if (status_.state == State::kUp) {
    status_.state = State::kConnecting;
    wanted_since_ = Clock::now();
  }
  output_ = -1;
  writer_ = {};
  batch_due_.reset();
  unanswered_ = 0;
  last_transmitted_id_ = 0;
  draining_ = false;
  const std::vector<std::function<void()>> listeners = disconnect_listeners_;
  lock.unlock();
  for (const auto& listener : listeners) listener();
  fail_requests({ECONNRESET, "the connection to the sandbox was lost"}, [](const Pending& request) {
    return request.options.connection != 0 ||
           (request.sent_on != 0 && request.delivery == Delivery::kUnrepeated);
  });
  lock.lock();
  for (auto& [id, request] : requests_) request.sent_on = 0;
}

// After a failed attempt or a lost connection: decides whether calls go on waiting, and backs off.
void Link::back_off(const Error& error) {
  const Error shown =
      error.code == EPROTO ? error.within("the sandbox's agent was refused") : error;
  Lock lock(mutex_);
  if (closing_) return;
  if (std::exchange(status_.problem, shown.message) != shown.message || error.code == ECONNRESET)
    spdlog::warn("{}", shown.message);
  const bool never_up = !ever_up_;
  const bool permanent = error.code == ETIMEDOUT || error.code == EPROTO || error.code == ESTALE ||
                         error.code == kLoginRefused;
  const bool give_up = never_up || permanent || status_.state == State::kDown ||
                       Clock::now() - wanted_since_ > options_.silence_timeout;
  lock.unlock();
  if (give_up) go_down(shown);

  lock.lock();
  if (never_up) closing_ = true;
  // Trying again would wake a paid machine that nobody is using.
  if (options_.linger != Clock::duration() && requests_.empty() && holds_ == 0 &&
      Clock::now() - last_used_ > options_.linger)
    status_.state = State::kResting;
  lock.unlock();
  if (error.code == EPROTO) backoff_ = kMaxBackoff;
  if (error.code == kLoginRefused) backoff_ = {};  // the LoginGate does the waiting
  sleep_until(Clock::now() + backoff_);
  backoff_ = std::clamp<Clock::duration>(2 * backoff_, 10ms, kMaxBackoff);
}

void Link::sleep_until(Clock::time_point until) {
  while (Clock::now() < until) {
    check_connect_timeout();
    Lock lock(mutex_);
    if (changed_.wait_until(lock, std::min(until, Clock::now() + 250ms),
                            [this]() REQUIRES(mutex_) { return closing_; }))
      return;
  }
}

void Link::check_connect_timeout() {
  Lock lock(mutex_);
  if (status_.state != State::kConnecting || !ever_up_ ||
      Clock::now() - wanted_since_ < options_.connect_timeout)
    return;
  Error error = timed_out("the sandbox could not be reached", options_.connect_timeout);
  if (!status_.problem.empty()) error.message += " (" + status_.problem + ")";
  lock.unlock();
  go_down(error);
}

void Link::go_down(const Error& error) {
  Lock lock(mutex_);
  // As a rule EIO, so that nobody takes the link's errno (such as a dial's ENOENT) for their
  // file's.
  const Error shown{error.code == ESTALE || !ever_up_ ? error.code : EIO, error.message};
  status_.state = State::kDown;
  failure_ = shown;
  changed_.notify_all();
  std::vector<Permit> credits;  // of lasting requests too, so that nobody waits for the window
  credits.reserve(requests_.size());
  for (auto& [id, request] : requests_) credits.push_back(std::move(request.options.credit));
  lock.unlock();
  fail_requests(shown, [](const Pending& request) {
    return !request.options.lasting &&
           (request.method != msg::Hello::kMethod || request.sent_on == 0);
  });
}

void Link::fail_requests(const Error& error, const std::function<bool(const Pending&)>& chosen) {
  std::vector<Pending> failed;
  {
    const Lock lock(mutex_);
    for (auto request = requests_.begin(); request != requests_.end();) {
      if (chosen(request->second))
        failed.push_back(std::move(requests_.extract(request++).mapped()));
      else
        ++request;
    }
  }
  for (const Pending& request : failed) std::ignore = request.done(error);
}

Status Link::request_connection() {
  last_used_ = Clock::now();
  if (closing_ && status_.state != State::kDown) return link_closed();
  if (status_.state == State::kDown) return failure_;
  if (status_.state == State::kResting) {
    status_.state = State::kConnecting;
    wanted_since_ = Clock::now();
    changed_.notify_all();
  }
  return {};
}

void Link::transmit(bool may_gather) {
  if (status_.state != State::kUp) return;
  const auto first = requests_.upper_bound(last_transmitted_id_);
  if (first == requests_.end()) return;
  for (auto request = first; request != requests_.end(); ++request)
    if (request->second.sent_on == 0) put_on_wire(request->first, request->second);
  last_transmitted_id_ = last_id_;
  may_gather ? flush_or_gather() : flush();
}

// For Hello, Ping and Goodbye, which skip the queue and do not count as use of the link.
void Link::send_internal(Method method, std::string payload, Completion done) {
  Pending request{.method = method,
                  .body = FrameBody::pack(std::move(payload), false),
                  .options = {.connection = status_.connections},
                  .done = std::move(done)};
  ++last_id_;
  put_on_wire(last_id_, requests_.emplace(last_id_, std::move(request)).first->second);
  flush();
}

void Link::put_on_wire(uint64_t id, Pending& request) {
  if (request.delivery == Delivery::kOnce && request.serial == 0) request.serial = ++last_serial_;
  request.sent_on = status_.connections;
  request.sent_at = last_sent_ = Clock::now();
  if (unanswered_++ == 0) quiet_since_ = last_sent_;
  writer_.push({Frame::Kind::kRequest, request.method, id, request.serial}, request.body);
  request.ends_at = writer_.pushed();
}

// A failed write is ignored here, since the Link's thread meets it again when it sends the rest.
void Link::flush() {
  batch_due_.reset();
  last_flushed_ = Clock::now();
  if (const auto sent = writer_.flush(output_)) status_.bytes_sent += *sent;
  if (writer_.queued() > 0) wakeup_.notify();
}

void Link::flush_or_gather() {
  const auto due = last_flushed_ + kBatchPeriod;
  if (Clock::now() >= due || writer_.queued() >= kFullBatch) return flush();
  if (!std::exchange(batch_due_, due)) wakeup_.notify();
}

}  // namespace hermitfs
