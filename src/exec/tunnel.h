#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "base/worker.h"
#include "exec/download_window.h"
#include "wire/link.h"
#include "wire/socket_mux.h"

namespace hermitfs {

// One forwarded port, as its listener, its connections and `status` share it. For any thread.
class ForwardedPort {
 public:
  explicit ForwardedPort(PortPair numbers) : numbers_(numbers) {}

  PortPair numbers() const { return numbers_; }
  size_t connections() const { return connections_; }

  // Why the latest connection failed. It is empty once another has succeeded.
  void set_problem(const std::string& problem);
  std::string problem() const;
  // A problem is returned once, however many connections in a row meet it.
  std::string take_new_problem();

 private:
  friend class Tunnel;

  const PortPair numbers_;
  std::atomic<size_t> connections_ = 0;
  mutable Mutex mutex_;
  std::string problem_ GUARDED_BY(mutex_);
  std::string new_problem_ GUARDED_BY(mutex_);
};

// The host's side of the forward service: it carries accepted sockets to ports in the sandbox. Make
// it before the Link is opened, and close the Link before destroying it.
class Tunnel final : private SocketMux::Owner {
 public:
  static constexpr size_t kMaxConnections = 1024;

  explicit Tunnel(Link& link);
  ~Tunnel() override;

  // Waits for the link, and holds it open while the connection lasts. `socket` must be
  // non-blocking. It is reset after any failure, now or later.
  Status carry(UniqueFd socket, const std::shared_ptr<ForwardedPort>& port);
  // Resets those connections of `port` that are still open after `delay`.
  void reset_after(Clock::duration delay, const std::shared_ptr<ForwardedPort>& port);

 private:
  struct Client;

  // On the Link's thread. Has the loop's thread call `apply`, unless the link's connection changes.
  Status deliver(size_t size, std::function<Status()> apply);
  // From any thread. `share` of the link's window is given back with the reply.
  template <class Request>
  void transmit(const Request& request, uint64_t connection, Permit share = nullptr,
                std::function<void()> on_reply = nullptr);
  // From any thread. Drops the link's connection, after which no segment may follow on it.
  void abandon(uint64_t connection, const Error& why);

  // These run on the loop's thread.
  void open(const std::shared_ptr<Client>& client, uint64_t connection);
  void on_connected(const msg::PortConnected& event);
  void drop_stale_connections();
  template <class Request>
  void send_in_order(Request request, size_t size);
  void send_credit(const msg::HostSegment& request);
  void send(Segment segment) override;
  size_t window() override;
  void closed(uint64_t id) override { clients_.erase(id); }

  Link& link_;
  std::atomic<size_t> open_clients_ = 0;
  std::atomic<uint64_t> abandoned_ = 0;  // a connection of the link
  // Bytes on their way from the Link's thread to the loop's, and from there through `sender_`.
  std::atomic<size_t> inbox_size_ = 0;
  std::atomic<size_t> outbox_size_ = 0;
  DownloadWindow download_window_;
  EventLoop loop_;

  // Used by the loop's thread only.
  uint64_t connection_ = 0;  // of the link, which the next two belong to
  std::map<uint64_t, std::shared_ptr<Client>> clients_;
  std::optional<SocketMux> mux_;
  uint64_t last_id_ = 0;

  Worker sender_;  // waits for room in the window, which the loop's thread must not
  std::once_flag thread_started_;
  std::thread thread_;  // from the first connection on, since most mounts never forward
};

}  // namespace hermitfs
