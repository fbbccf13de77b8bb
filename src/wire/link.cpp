#include "wire/link.h"

#include <algorithm>

#include "wire/link_core.h"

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

Link::Link(LinkOptions options) : core_(std::make_unique<Core>(std::move(options))) {}

Link::~Link() { close(); }

Status Link::open(const std::function<void()>& meanwhile) {
  core_->thread = std::thread(&Core::run, core_.get());
  if (meanwhile) {
    const InterruptScope scope([this] { return status().state != Core::State::kConnecting; });
    meanwhile();
  }
  TRY(connect());
  return {};
}

void Link::close() {
  {
    const Lock lock(core_->mutex);
    core_->closing = true;
  }
  core_->changed.notify_all();
  core_->wakeup.notify();
  if (core_->thread.joinable()) core_->thread.join();
}

Status Link::submit(Method method, Delivery delivery, std::string payload, SendOptions options,
                    Completion done) {
  if (payload.size() > kMaxMessageSize)
    return Error{EMSGSIZE, "a request is larger than the limit of 2 MiB"};
  const size_t min_share = payload.size() / kMaxCountedCompression;
  FrameBody body = FrameBody::pack(std::move(payload), core_->options.compress);
  if (options.bulk) options.credit = TRY(reserve(std::max(body.bytes->size(), min_share)));
  Core::Request request{method, delivery, std::move(body), std::move(options), std::move(done)};
  const Lock lock(core_->mutex);
  const uint64_t wanted = request.options.connection;
  if (wanted != 0 &&
      (core_->status.state != Core::State::kUp || wanted != core_->status.connections))
    return Error{ECONNRESET, "the connection to the sandbox was lost"};
  TRY(core_->admit());
  core_->enqueue(std::move(request));
  return {};
}

Status Link::admit() {
  const Lock lock(core_->mutex);
  return core_->admit();
}

Status Link::Core::admit() {
  TRY(request_connection());
  if (requests.size() < kMaxUnanswered) return {};
  return Error{ENOBUFS, "too many requests await the sandbox"};
}

void Link::subscribe(Method method, std::function<Status(std::string_view)> handler) {
  const Lock lock(core_->mutex);
  core_->handlers[method] = std::move(handler);
}

void Link::on_connected(std::function<void()> listener) {
  const Lock lock(core_->mutex);
  core_->connect_listeners.push_back(std::move(listener));
}

void Link::on_disconnected(std::function<void()> listener) {
  const Lock lock(core_->mutex);
  core_->disconnect_listeners.push_back(std::move(listener));
}

void Link::reconnect(std::string why) {
  const Lock lock(core_->mutex);
  core_->forced_disconnect = Error{ECONNRESET, std::move(why)};
  core_->wakeup.notify();
}

Result<uint64_t> Link::connect() {
  Lock lock(core_->mutex);
  for (;;) {
    TRY(core_->request_connection());
    if (core_->status.state == Core::State::kUp) return core_->status.connections;
    TRY(wait_until(core_->changed, lock, [this]() REQUIRES(core_->mutex) {
      return core_->status.state != Core::State::kConnecting;
    }));
  }
}

uint64_t Link::connection() const {
  const Lock lock(core_->mutex);
  return core_->status.state == Core::State::kUp ? core_->status.connections : 0;
}

msg::Welcome Link::welcome() const {
  const Lock lock(core_->mutex);
  return core_->welcome;
}

Result<RootInfo> Link::pin(bool create) {
  RootInfo root = TRY(call(msg::Pin{.create = create}));
  if (!root.attr.is_folder()) return Error{EPROTO, "the sandbox's root is not a folder"};
  const Lock lock(core_->mutex);
  core_->welcome.root = root;
  return root;
}

int64_t Link::remote_clock_ns() const {
  const Lock lock(core_->mutex);
  return wall_clock_ns() + core_->clock_offset_ns;
}

Result<Permit> Link::reserve(size_t bytes) {
  Lock lock(core_->mutex);
  auto& queue = core_->window_queue;
  queue.push_back(&lock);
  const Status admitted = wait_until(core_->changed, lock, [&]() REQUIRES(core_->mutex) {
    return queue.front() == &lock && core_->window.fits(bytes + kRequestCost);
  });
  std::erase(queue, &lock);
  core_->changed.notify_all();
  TRY(admitted);
  return core_->take_share(bytes + kRequestCost);
}

Permit Link::try_reserve(size_t bytes) {
  const Lock lock(core_->mutex);
  if (!core_->window_queue.empty() || !core_->window.fits(bytes + kRequestCost)) return nullptr;
  return core_->take_share(bytes + kRequestCost);
}

Permit Link::Core::take_share(size_t bytes) {
  return on_release([this, share = window.take(bytes, Clock::now())] {
    const Lock lock(mutex);
    window.give_back(share, Clock::now(), status.round_trip_time);
    changed.notify_all();
  });
}

size_t Link::window() const {
  const Lock lock(core_->mutex);
  return core_->window.size();
}

Permit Link::hold() {
  const Lock lock(core_->mutex);
  ++core_->holds;
  core_->draining = false;
  core_->transmit();
  return on_release([core = core_.get()] {
    const Lock lock(core->mutex);
    --core->holds;
  });
}

Permit Link::count_wait() {
  const Lock lock(core_->mutex);
  if (core_->waiters++ == 0) ++core_->status.round_trips;
  return on_release([core = core_.get()] {
    const Lock lock(core->mutex);
    --core->waiters;
  });
}

LinkStatus Link::status() const {
  const Lock lock(core_->mutex);
  return core_->status;
}

}  // namespace hermitfs
