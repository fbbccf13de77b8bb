// A TCP relay on 127.0.0.1 that gives a link a round-trip time, a bandwidth and faults.
//
// usage: relay TARGET_PORT RTT_MS MBIT     (MBIT 0: unlimited)
//
// It prints its port, obeys the lines on stdin and ends when stdin closes. Each line is answered
// with the bytes delivered so far, towards the target and back.
//   count         nothing more
//   cut           drops every connection
//   cut-after N   does so once N more bytes have been delivered
//   freeze        delivers nothing, on new connections either
//   strand        hangs up on the clients and holds what they sent; new connections work
//   refuse        hangs up on new connections
//   thaw          ends freeze, strand and refuse
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <iostream>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr size_t kMaxInFlight = 8 << 20;
enum Direction { kUp, kDown };

struct Packet {
  Clock::time_point due;
  std::string bytes;  // empty for the end of the stream
};

struct Lane {
  int from;
  int to;
  std::deque<Packet> queue;
  size_t in_flight = 0;
  std::condition_variable changed;
};

struct Connection {
  std::array<Lane, 2> lanes;
  bool stranded = false;
  bool cut = false;
};

sockaddr_in loopback(int port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}}; }

class Relay {
 public:
  Relay(int target_port, Seconds round_trip, double bytes_per_second)
      : target_port_(target_port), one_way_(round_trip / 2), bytes_per_second_(bytes_per_second) {}

  void serve(int client) {
    const int server = socket(AF_INET, SOCK_STREAM, 0);
    const sockaddr_in address = loopback(target_port_);
    std::unique_lock lock(mutex_);
    if (!refusing_ &&
        connect(server, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
      const int on = 1;
      for (const int fd : {client, server})
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
      const auto connection = connections_.emplace(connections_.end());
      connection->lanes[kUp].from = connection->lanes[kDown].to = client;
      connection->lanes[kUp].to = connection->lanes[kDown].from = server;
      lock.unlock();
      carry(*connection);
      lock.lock();
      connections_.erase(connection);
    }
    close(client);
    close(server);
  }

  void obey(const std::string& command) {
    const std::lock_guard lock(mutex_);
    if (command == "cut") cut();
    if (command == "cut-after") std::cin >> until_cut_.emplace();
    if (command == "freeze") frozen_ = true;
    if (command == "refuse") refusing_ = true;
    if (command == "thaw") frozen_ = refusing_ = false;
    for (Connection& connection : connections_) {
      if (command == "strand") {
        connection.stranded = true;
        shutdown(connection.lanes[kUp].from, SHUT_RDWR);
      }
      if (command == "thaw") connection.stranded = false;
      for (Lane& lane : connection.lanes) lane.changed.notify_all();
    }
    if (command == "strand") frozen_ = false;
    std::cout << delivered_[kUp] << ' ' << delivered_[kDown] << std::endl;
  }

 private:
  void carry(Connection& connection) {
    std::list<std::jthread> threads;
    for (const Direction direction : {kUp, kDown}) {
      threads.emplace_back(&Relay::receive, this, std::ref(connection), direction);
      threads.emplace_back(&Relay::deliver, this, std::ref(connection), direction);
    }
  }

  void receive(Connection& connection, Direction direction) {
    Lane& lane = connection.lanes[direction];
    std::array<char, 1 << 16> buffer;
    for (size_t size = 1; size > 0;) {
      size = std::max<ssize_t>(read(lane.from, buffer.data(), buffer.size()), 0);
      std::string bytes(buffer.data(), size);
      std::unique_lock lock(mutex_);
      lane.changed.wait(lock, [&] { return lane.in_flight < kMaxInFlight; });
      lane.queue.push_back({arrival(direction, size), std::move(bytes)});
      lane.in_flight += size;
      lane.changed.notify_all();
    }
  }

  void deliver(Connection& connection, Direction direction) {
    Lane& lane = connection.lanes[direction];
    for (;;) {
      std::unique_lock lock(mutex_);
      lane.changed.wait(lock, [&] { return !lane.queue.empty(); });
      const Packet packet = std::move(lane.queue.front());
      lane.queue.pop_front();
      lane.in_flight -= packet.bytes.size();
      lane.changed.notify_all();
      while (Clock::now() < packet.due) lane.changed.wait_until(lock, packet.due);
      lane.changed.wait(lock, [&] { return connection.cut || (!frozen_ && !connection.stranded); });
      if (packet.bytes.empty()) break;
      if (connection.cut) continue;

      const size_t size = std::min(packet.bytes.size(), until_cut_.value_or(SIZE_MAX));
      const bool last = until_cut_ && (*until_cut_ -= size) == 0;
      delivered_[direction] += size;
      lock.unlock();
      if (send(lane.to, packet.bytes.data(), size, MSG_NOSIGNAL) < 0) shutdown(lane.from, SHUT_RD);
      lock.lock();
      if (last) cut();
    }
    shutdown(lane.to, SHUT_WR);
  }

  Clock::time_point arrival(Direction direction, size_t size) {
    Clock::time_point& free_at = wire_free_[direction];
    free_at = std::max(free_at, Clock::now());
    if (bytes_per_second_ > 0)
      free_at += duration_cast<Clock::duration>(Seconds(double(size) / bytes_per_second_));
    return free_at + duration_cast<Clock::duration>(one_way_);
  }

  void cut() {
    until_cut_.reset();
    for (Connection& connection : connections_) {
      connection.cut = true;
      for (const Lane& lane : connection.lanes) shutdown(lane.from, SHUT_RDWR);
    }
  }

  const int target_port_;
  const Seconds one_way_;
  const double bytes_per_second_;

  std::mutex mutex_;  // guards all below, and the lanes' queues
  std::list<Connection> connections_;
  std::array<Clock::time_point, 2> wire_free_;  // all connections share one wire
  std::array<size_t, 2> delivered_{};
  std::optional<size_t> until_cut_;
  bool frozen_ = false;
  bool refusing_ = false;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: relay TARGET_PORT RTT_MS MBIT\n";
    return 2;
  }
  Relay relay(std::stoi(argv[1]), Seconds(std::stod(argv[2]) / 1000), std::stod(argv[3]) * 1e6 / 8);

  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = loopback(0);
  socklen_t length = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener, generic, length) || listen(listener, 128) ||
      getsockname(listener, generic, &length)) {
    perror("relay");
    return 1;
  }
  std::cout << ntohs(address.sin_port) << std::endl;

  std::thread([&] {
    for (int client; (client = accept(listener, nullptr, nullptr)) >= 0;)
      std::thread(&Relay::serve, &relay, client).detach();
  }).detach();
  for (std::string command; std::cin >> command;) relay.obey(command);
  _exit(0);  // the threads still use `relay`
}
