#include "wire/link.h"

#include <algorithm>

#include "base/crypto.h"

namespace hermitfs {
namespace {

// Added to each share of the window, which thereby bounds the number of requests too.
constexpr size_t kRequestCost = 512;
static_assert(Window::kMaxSize / kRequestCost < kMaxUnanswered / 2);
// The agent keeps an upload in memory, decompressed, until it is stored. So an upload counts as
// at least this fraction of its real size.
constexpr size_t kMaxCountedCompression = 4;

Permit on_release(std::function<void()> release) {
  static char non_null = 0;
  return {&non_null, [release = std::move(release)](void*) { release(); }};
}

}  // namespace

Link::Link(LinkOptions options) : options_(std::move(options)), incarnation_(random_number()) {}

Link::~Link() { close(); }

Status Link::open(const std::function<void()>& meanwhile) {
  thread_ = std::thread(&Link::run, this);
  if (meanwhile) {
    const InterruptScope scope([this] { return status().state != State::kConnecting; });
    meanwhile();
  }
  TRY(connect());
  return {};
}

void Link::close() {
  {
    const Lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  wakeup_.notify();
  if (thread_.joinable()) thread_.join();
}

Status Link::submit(Method method, Delivery delivery, bool is_batched, std::string payload,
                    SendOptions options, Completion done) {
  if (payload.size() > kMaxMessageSize)
    return Error{EMSGSIZE, "a request is larger than the limit of 2 MiB"};
  const size_t min_share = payload.size() / kMaxCountedCompression;
  FrameBody body = FrameBody::pack(std::move(payload), options_.compress);
  if (options.bulk) options.credit = TRY(reserve(std::max(body.bytes->size(), min_share)));
  Pending request{method, delivery, std::move(body), std::move(options), std::move(done)};
  const Lock lock(mutex_);
  const uint64_t wanted = request.options.connection;
  if (wanted != 0 && (status_.state != State::kUp || wanted != status_.connections))
    return Error{ECONNRESET, "the connection to the sandbox was lost"};
  if (Status admitted = check_admission(); !admitted && !request.options.lasting) return admitted;
  requests_.emplace(++last_id_, std::move(request));
  ++status_.requests;
  if (!draining_ || wanted != 0) transmit(is_batched);
  return {};
}

Status Link::admit() {
  const Lock lock(mutex_);
  return check_admission();
}

Status Link::check_admission() {
  TRY(request_connection());
  if (requests_.size() < kMaxUnanswered) return {};
  return Error{ENOBUFS, "too many requests await the sandbox"};
}

void Link::subscribe(Method method, std::function<Status(std::string_view)> handler) {
  const Lock lock(mutex_);
  handlers_[method] = std::move(handler);
}

void Link::on_connected(std::function<void()> listener) {
  const Lock lock(mutex_);
  connect_listeners_.push_back(std::move(listener));
}

void Link::on_disconnected(std::function<void()> listener) {
  const Lock lock(mutex_);
  disconnect_listeners_.push_back(std::move(listener));
}

void Link::reconnect(std::string why) {
  const Lock lock(mutex_);
  forced_disconnect_ = Error{ECONNRESET, std::move(why)};
  wakeup_.notify();
}

Result<uint64_t> Link::connect() {
  Lock lock(mutex_);
  for (;;) {
    TRY(request_connection());
    if (status_.state == State::kUp) return status_.connections;
    TRY(wait_until(changed_, lock,
                   [this]() REQUIRES(mutex_) { return status_.state != State::kConnecting; }));
  }
}

uint64_t Link::connection() const {
  const Lock lock(mutex_);
  return status_.state == State::kUp ? status_.connections : 0;
}

msg::Welcome Link::welcome() const {
  const Lock lock(mutex_);
  return welcome_;
}

Result<RootInfo> Link::pin(bool create) {
  RootInfo root = TRY(call(msg::Pin{.create = create}));
  if (!root.attr.is_folder()) return Error{EPROTO, "the sandbox's root is not a folder"};
  const Lock lock(mutex_);
  welcome_.root = root;
  return root;
}

int64_t Link::remote_clock_ns() const {
  const Lock lock(mutex_);
  return wall_clock_ns() + clock_offset_ns_;
}

Result<Permit> Link::reserve(size_t bytes) {
  Lock lock(mutex_);
  window_queue_.push_back(&lock);
  const Status admitted = wait_until(changed_, lock, [&]() REQUIRES(mutex_) {
    return window_queue_.front() == &lock && window_.fits(bytes + kRequestCost);
  });
  std::erase(window_queue_, &lock);
  changed_.notify_all();
  TRY(admitted);
  return take_share(bytes + kRequestCost);
}

Permit Link::try_reserve(size_t bytes) {
  const Lock lock(mutex_);
  if (!window_queue_.empty() || !window_.fits(bytes + kRequestCost)) return nullptr;
  return take_share(bytes + kRequestCost);
}

Permit Link::take_share(size_t bytes) {
  return on_release([this, share = window_.take(bytes, Clock::now())] {
    const Lock lock(mutex_);
    window_.give_back(share, Clock::now(), status_.round_trip_time);
    changed_.notify_all();
  });
}

size_t Link::window() const {
  const Lock lock(mutex_);
  return window_.size();
}

Permit Link::hold() {
  const Lock lock(mutex_);
  ++holds_;
  draining_ = false;
  transmit();
  return on_release([this] {
    const Lock lock(mutex_);
    --holds_;
  });
}

Permit Link::count_wait() {
  const Lock lock(mutex_);
  if (batch_due_) flush();
  if (waiters_++ == 0) {
    ++status_.round_trips;
    waiting_since_ = Clock::now();
  }
  return on_release([this] {
    const Lock lock(mutex_);
    if (--waiters_ == 0) status_.waited += Clock::now() - waiting_since_;
  });
}

LinkStatus Link::status() const {
  const Lock lock(mutex_);
  return status_;
}

}  // namespace hermitfs
