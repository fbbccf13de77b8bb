#include "wire/link_core.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <future>

#include <spdlog/spdlog.h>

#include "base/crypto.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr auto kIdlePingPeriod = 10s;
constexpr auto kBusyPingPeriod = 2s;
constexpr auto kLongestBackoff = 5s;
constexpr size_t kMaxFailureText = 4096;

Error link_closed() { return {ENOTCONN, "the mount is closing"}; }

Error timed_out(std::string_view what, Clock::duration after) {
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(after).count();
  return {ETIMEDOUT, std::string(what) + " for " + std::to_string(seconds) + " s"};
}

}  // namespace

Link::Core::Core(LinkOptions link_options)
    : options(std::move(link_options)), incarnation_(std::stoull(random_hex(8), nullptr, 16)) {}

void Link::Core::run() {
  for (std::unique_lock lock(mutex); !closing; lock.lock()) {
    changed.wait(lock, [this] { return closing || status.state != State::kResting; });
    if (closing) break;
    lock.unlock();
    auto channel = dial();
    const Status ended = channel ? converse(**channel) : channel.error();
    if (channel) channel->reset();
    if (ended)
      pause(Clock::now() + options.rest_gap);
    else
      recover(ended.error());
  }
  // Why the first connection failed must still be there when open() looks.
  if (ever_up_ || failure.message.empty()) go_down(link_closed());
}

Result<std::unique_ptr<Channel>> Link::Core::dial() {
  std::stop_source stop;
  auto attempt = std::async(std::launch::async, options.dial, stop.get_token());
  const auto started = Clock::now();
  while (attempt.wait_for(50ms) != std::future_status::ready) {
    check_patience();
    // The first attempt may be asking the user for a passphrase.
    const std::lock_guard lock(mutex);
    if (closing || (ever_up_ && Clock::now() - started > 4 * options.connect_timeout))
      stop.request_stop();
  }
  return attempt.get();
}

// A success means that the connection was closed on purpose.
Status Link::Core::converse(Channel& channel) {
  Status ended = greet(channel);
  while (ended) {
    const auto next = keep_time();
    if (next && *next == Clock::time_point()) {
      part(channel);
      break;
    }
    ended = next ? exchange(channel, *next) : next.error();
  }
  hang_up();
  if (ended.code() != ECONNRESET) return ended;
  const std::string words = channel.stderr_tail();
  return words.empty() ? ended : Error{ECONNRESET, ended.error().message + ": " + words};
}

Status Link::Core::greet(const Channel& channel) {
  for (const int fd : {channel.read_fd(), channel.write_fd()}) {
    set_nonblocking(fd);
    ::fcntl(fd, F_SETPIPE_SZ, 2 * kPieceSize);
  }
  reader_ = {};
  opened_at_ = Clock::now();
  const auto greeted = std::make_shared<std::optional<Status>>();
  {
    const std::lock_guard lock(mutex);
    output_ = channel.write_fd();
    cut.reset();
    status.round_trip_time = {};
    const msg::Hello hello{options.mount_key, incarnation_,     ++status.connections,
                           options.root,      options.compress, last_serial_};
    send_own(msg::Hello::kMethod, encode(hello), [this, greeted](auto payload) {
      *greeted = [&]() -> Status { return accept(TRY(decode<msg::Welcome>(TRY(payload)))); }();
      return Status();
    });
  }
  while (!*greeted) {
    if (Clock::now() - opened_at_ > options.silence_timeout)
      return timed_out("the agent did not answer", options.silence_timeout);
    check_patience();
    TRY(exchange(channel, Clock::now() + 100ms));
    const std::lock_guard lock(mutex);
    if (closing) return link_closed();
  }
  return **greeted;
}

Status Link::Core::accept(msg::Welcome greeting) {
  if (greeting.root && !greeting.root->attr.is_folder())
    return Error{EPROTO, "the root is not a folder"};
  std::unique_lock lock(mutex);
  if (welcome.root && (!greeting.root || greeting.root->attr.id != welcome.root->attr.id)) {
    const Error replaced{ESTALE,
                         "the sandbox's workspace was replaced or removed; unmount it, and "
                         "mount again to use the new one"};
    if (!options.accept_new_root) return replaced;
    lock.unlock();
    fail_requests(replaced, [](const Request&) { return true; });
    lock.lock();
  }
  constexpr int64_t kSaneClock = INT64_MAX / 2;
  clock_offset_ns = std::clamp<int64_t>(greeting.clock_ns, 0, kSaneClock) - wall_clock_ns() +
                    std::chrono::nanoseconds(status.round_trip_time).count() / 2;
  welcome = std::move(greeting);
  status.state = State::kUp;
  ever_up_ = true;
  last_used_ = Clock::now();
  transmit();
  changed.notify_all();
  spdlog::debug("connection {} is up", status.connections);
  lock.unlock();
  notify(connect_listeners);
  return {};
}

// Moves bytes both ways, waiting no later than `until`.
Status Link::Core::exchange(const Channel& channel, Clock::time_point until) {
  std::unique_lock lock(mutex);
  std::array<pollfd, 3> polled = {{{channel.read_fd(), POLLIN, 0},
                                   {writer_.queued() > 0 ? output_ : -1, POLLOUT, 0},
                                   {wakeup.fd(), POLLIN, 0}}};
  lock.unlock();
  const auto wait = std::chrono::ceil<std::chrono::milliseconds>(until - Clock::now());
  ::poll(polled.data(), polled.size(), std::max(0, static_cast<int>(wait.count())));
  if (polled[2].revents != 0) wakeup.clear();
  const size_t received = polled[0].revents != 0 ? TRY(reader_.fill(channel.read_fd())) : 0;

  lock.lock();
  status.bytes_received += received;
  if (received > 0) quiet_since_ = Clock::now();
  if (polled[1].revents != 0) status.bytes_sent += TRY(writer_.flush(output_));
  lock.unlock();
  while (const std::optional<Frame> frame = TRY(reader_.next()))
    if (const Status handled = dispatch(*frame); !handled)
      return Error{EPROTO, handled.error().message};
  return {};
}

Status Link::Core::dispatch(const Frame& frame) {
  std::unique_lock lock(mutex);
  if (frame.kind == Frame::Kind::kEvent) {
    if (frame.method == msg::Heartbeat::kMethod) return {};
    const auto found = handlers.find(frame.method);
    if (found == handlers.end()) return Error{EPROTO, "an event is of no known kind"};
    const auto handler = found->second;
    lock.unlock();
    return handler(frame.payload);
  }

  const auto found = requests.find(frame.id);
  if (frame.kind == Frame::Kind::kRequest) return Error{EPROTO, "the agent made a request"};
  if (found == requests.end() || found->second.sent_on != status.connections)
    return Error{EPROTO, "a reply answers no request"};
  // Otherwise an agent that reads nothing could open the window, and have the output pile up here.
  if (found->second.ends_at > writer_.flushed())
    return Error{EPROTO, "a reply came before its request was sent"};
  std::optional<msg::Failure> failed;
  if (frame.kind == Frame::Kind::kFailure) failed = TRY(decode<msg::Failure>(frame.payload));
  const Request request = std::move(requests.extract(found).mapped());
  --unanswered_;
  const Clock::duration took = Clock::now() - request.sent_at;
  if (status.round_trip_time == Clock::duration() || took < status.round_trip_time)
    status.round_trip_time = took;
  if (request.method != msg::Hello::kMethod) backoff_ = {};
  lock.unlock();

  if (!failed) return request.done(frame.payload);
  // The kernel takes no other codes, and these two would switch a call off or make callers spin.
  const bool usable = failed->code > 0 && failed->code <= EHWPOISON && failed->code != ENOSYS &&
                      failed->code != EINTR;
  return request.done(
      Error{usable ? failed->code : EIO, printable(failed->message.substr(0, kMaxFailureText))});
}

// Pings, and checks the deadlines. Returns when to look again, or zero if it is time to part.
Result<Clock::time_point> Link::Core::keep_time() {
  const std::lock_guard lock(mutex);
  const auto now = Clock::now();
  if (cut) return *cut;
  if (closing || wants_rest(now)) {
    wanted_since_ = now;
    status.state = requests.empty() ? State::kResting : State::kConnecting;
    return Clock::time_point();
  }
  if (unanswered_ > 0 && now - quiet_since_ > options.silence_timeout)
    return timed_out("the sandbox did not answer", options.silence_timeout);
  if (now - deadlines_checked_ > 1s) {
    deadlines_checked_ = now;
    for (const auto& [id, request] : requests)
      if (request.sent_on != 0 && now - request.sent_at > request.options.deadline)
        return timed_out("the agent left a request unanswered", request.options.deadline);
  }
  const Clock::duration period =
      unanswered_ > 0 ? std::min<Clock::duration>(kBusyPingPeriod, options.silence_timeout / 4)
                      : kIdlePingPeriod;
  if (now - last_spoke_ >= period) send_own(msg::Ping::kMethod, {}, [](auto) { return Status(); });
  const bool watchful = unanswered_ > 0 || options.linger != Clock::duration();
  // A request sent meanwhile does not wake this thread, so no sleep may be as long as the silence.
  return watchful ? now + 200ms : std::min(last_spoke_ + period, now + options.silence_timeout / 3);
}

bool Link::Core::wants_rest(Clock::time_point now) {
  const auto past = [now](Clock::time_point since, Clock::duration limit) {
    return limit != Clock::duration() && now - since > limit;
  };
  if (holds > 0 || (unanswered_ > 0 && requests.rbegin()->second.method != msg::Ping::kMethod))
    last_used_ = now;
  draining = holds == 0 && (past(last_used_, options.linger) || past(opened_at_, options.max_open));
  if (!draining) transmit();
  return draining && unanswered_ == 0;
}

void Link::Core::part(const Channel& channel) {
  std::unique_lock lock(mutex);
  const auto until =
      Clock::now() + 200ms + std::min<Clock::duration>(2 * status.round_trip_time, 1s);
  const auto answered = std::make_shared<bool>();
  send_own(msg::Goodbye::kMethod, {}, [answered](auto) { return *answered = true, Status(); });
  lock.unlock();
  while (!*answered && Clock::now() < until)
    if (!exchange(channel, until)) break;
}

void Link::Core::hang_up() {
  {
    const std::lock_guard lock(mutex);
    if (status.state == State::kUp) {
      status.state = State::kConnecting;
      wanted_since_ = Clock::now();
    }
    output_ = -1;
    writer_ = {};
    unanswered_ = 0;
    last_transmitted_id_ = 0;
    draining = false;
  }
  notify(disconnect_listeners);
  fail_requests({ECONNRESET, "the connection to the sandbox was lost"}, [](const Request& request) {
    return request.options.connection != 0 ||
           (request.sent_on != 0 && request.delivery == Delivery::kUnrepeated);
  });
  const std::lock_guard lock(mutex);
  for (auto& [id, request] : requests) request.sent_on = 0;
}

// After a failed attempt or a lost connection: decides whether calls go on waiting, and backs off.
void Link::Core::recover(const Error& error) {
  const Error shown =
      error.code == EPROTO ? error.within("the sandbox's agent was refused") : error;
  std::unique_lock lock(mutex);
  if (closing) return;
  if (std::exchange(status.problem, shown.message) != shown.message || error.code == ECONNRESET)
    spdlog::warn("{}", shown.message);
  const bool never_up = !ever_up_;
  const bool hopeless = error.code == ETIMEDOUT || error.code == EPROTO || error.code == ESTALE;
  const bool give_up = never_up || hopeless || status.state == State::kDown ||
                       Clock::now() - wanted_since_ > options.silence_timeout;
  lock.unlock();
  if (give_up) go_down(shown);

  lock.lock();
  if (never_up) closing = true;
  // Trying again would wake a paid machine that nobody is using.
  if (options.linger != Clock::duration() && requests.empty() && holds == 0 &&
      Clock::now() - last_used_ > options.linger)
    status.state = State::kResting;
  lock.unlock();
  if (error.code == EPROTO) backoff_ = kLongestBackoff;
  pause(Clock::now() + backoff_);
  backoff_ = std::clamp<Clock::duration>(2 * backoff_, 10ms, kLongestBackoff);
}

void Link::Core::pause(Clock::time_point until) {
  while (Clock::now() < until) {
    check_patience();
    std::unique_lock lock(mutex);
    if (changed.wait_until(lock, std::min(until, Clock::now() + 250ms), [this] { return closing; }))
      return;
  }
}

void Link::Core::check_patience() {
  std::unique_lock lock(mutex);
  if (status.state != State::kConnecting || !ever_up_ ||
      Clock::now() - wanted_since_ < options.connect_timeout)
    return;
  Error error = timed_out("the sandbox could not be reached", options.connect_timeout);
  if (!status.problem.empty()) error.message += " (" + status.problem + ")";
  lock.unlock();
  go_down(error);
}

void Link::Core::go_down(const Error& error) {
  {
    const std::lock_guard lock(mutex);
    status.state = State::kDown;
    // A caller must not take the link's trouble for a verdict on its own file.
    const bool telling = error.code == ESTALE || !ever_up_;
    failure = {telling ? error.code : EIO, error.message};
    changed.notify_all();
  }
  fail_requests(failure, [](const Request& request) {
    return request.method != msg::Hello::kMethod || request.sent_on == 0;
  });
}

void Link::Core::fail_requests(const Error& error,
                               const std::function<bool(const Request&)>& chosen) {
  std::vector<Request> failed;
  {
    const std::lock_guard lock(mutex);
    for (auto request = requests.begin(); request != requests.end();) {
      if (chosen(request->second))
        failed.push_back(std::move(requests.extract(request++).mapped()));
      else
        ++request;
    }
  }
  for (const Request& request : failed) std::ignore = request.done(error);
}

void Link::Core::notify(const std::vector<std::function<void()>>& listeners) {
  std::unique_lock lock(mutex);
  const auto copies = listeners;  // NOLINT(performance-unnecessary-copy-initialization)
  lock.unlock();
  for (const auto& listener : copies) listener();
}

Status Link::Core::demand() {
  last_used_ = Clock::now();
  if (closing && status.state != State::kDown) return link_closed();
  if (status.state == State::kDown) return failure;
  if (status.state == State::kResting) {
    status.state = State::kConnecting;
    wanted_since_ = Clock::now();
    changed.notify_all();
  }
  return {};
}

void Link::Core::enqueue(Request request) {
  const bool urgent = !draining || request.options.connection != 0;
  requests.emplace(++last_id_, std::move(request));
  ++status.requests;
  if (urgent) transmit();
}

void Link::Core::transmit() {
  if (status.state != State::kUp) return;
  const auto first = requests.upper_bound(last_transmitted_id_);
  if (first == requests.end()) return;
  for (auto request = first; request != requests.end(); ++request)
    if (request->second.sent_on == 0) put_on_wire(request->first, request->second);
  last_transmitted_id_ = last_id_;
  flush();
}

// Out of turn, and not counted as use.
void Link::Core::send_own(Method method, std::string payload, Completion done) {
  Request request{.method = method,
                  .body = FrameBody::pack(std::move(payload), false),
                  .options = {.connection = status.connections},
                  .done = std::move(done)};
  ++last_id_;
  put_on_wire(last_id_, requests.emplace(last_id_, std::move(request)).first->second);
  flush();
}

void Link::Core::put_on_wire(uint64_t id, Request& request) {
  if (request.delivery == Delivery::kOnce && request.serial == 0) request.serial = ++last_serial_;
  request.sent_on = status.connections;
  request.sent_at = last_spoke_ = Clock::now();
  if (unanswered_++ == 0) quiet_since_ = last_spoke_;
  writer_.push({Frame::Kind::kRequest, request.method, id, request.serial}, request.body);
  request.ends_at = writer_.pushed();
}

// A failure shows again on the Link's thread, when it polls for what is left.
void Link::Core::flush() {
  if (const auto sent = writer_.flush(output_)) status.bytes_sent += *sent;
  if (writer_.queued() > 0) wakeup.notify();
}

}  // namespace hermitfs
