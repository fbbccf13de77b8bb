#include "exec/tunnel.h"

#include <gtest/gtest.h>
#include <poll.h>

#include <atomic>
#include <deque>
#include <future>

#include "scripted_agent.h"
#include "wire/loopback.h"

namespace hermitfs {
namespace {

// A Tunnel to an agent that follows a script, with one client that reads nothing unless asked to.
class LyingTunnelTest : public testing::Test {
 protected:
  ~LyingTunnelTest() override { link_->close(); }

  void connect(const ScriptedAgent::Script& script) {
    if (link_) link_->close();
    tunnel_.reset();
    link_.emplace(LinkOptions{.dial = ScriptedAgent::dialer(script)});
    tunnel_.emplace(*link_);
    ASSERT_TRUE(link_->open());
    const LoopbackListener listener = std::move(*listen_on_loopback(0));
    client_ = std::move(*connect_to_loopback(AF_INET, listener.port));
    ASSERT_TRUE(poll_fd(listener.sockets[0].get(), POLLIN, 10'000));
    UniqueFd accepted(::accept4(listener.sockets[0].get(), nullptr, nullptr, SOCK_NONBLOCK));
    ASSERT_TRUE(write_all(client_.get(), "request"));
    ASSERT_TRUE(tunnel_->carry(std::move(accepted), port_));
  }

  // `answer` is called for each of the host's segments.
  void connect_answering(const std::function<void(ScriptedAgent&, const Segment&)>& answer) {
    connect([answer](ScriptedAgent& agent, const Frame& request) {
      agent.reply(request.id, Done{});
      if (request.method == msg::HostSegment::kMethod)
        answer(agent, decode<msg::HostSegment>(request.payload)->segment);
    });
  }

  void expect_reset_because(const std::string& why) {
    EXPECT_TRUE(poll_fd(client_.get(), 0, 20'000));
    for (int i = 0; i < 2000 && link_->status().problem.empty(); ++i)
      std::this_thread::sleep_for(10ms);
    EXPECT_NE(link_->status().problem.find(why), std::string::npos) << link_->status().problem;
  }

  static msg::AgentSegment data(size_t size) {
    return {{Segment::Kind::kData, 1, std::string(size, 'x')}};
  }

  std::optional<Link> link_;
  std::optional<Tunnel> tunnel_;
  const std::shared_ptr<ForwardedPort> port_ = std::make_shared<ForwardedPort>(PortPair{0, 80});
  UniqueFd client_;
};

TEST_F(LyingTunnelTest, TheFirstBytesDoNotWaitForAnAnswerToTheOpen) {
  const auto seen = std::make_shared<std::promise<std::string>>();
  connect([seen, port = 0](ScriptedAgent&, const Frame& request) mutable {
    if (request.method == msg::ConnectPort::kMethod)
      port = decode<msg::ConnectPort>(request.payload)->port;
    if (request.method != msg::HostSegment::kMethod) return;
    const Segment segment = decode<msg::HostSegment>(request.payload)->segment;
    if (!segment.data.empty()) seen->set_value(std::to_string(port) + " " + segment.data);
  });
  std::future<std::string> first = seen->get_future();
  ASSERT_EQ(first.wait_for(10s), std::future_status::ready);
  EXPECT_EQ(first.get(), "80 request");
}

TEST_F(LyingTunnelTest, AFloodIsRefusedWhateverTheSizeOfItsPieces) {
  for (const size_t size : {size_t{1024}, kPieceSize, kMaxMessageSize - 100}) {
    connect_answering([size](ScriptedAgent& agent, const Segment& segment) {
      if (segment.kind != Segment::Kind::kData) return;
      while (agent.emit(data(size))) continue;
    });
    expect_reset_because("the sandbox's agent was refused");
  }
}

TEST_F(LyingTunnelTest, APausedConnectionGetsOnlyWhatWasInTransit) {
  const auto sent_while_paused = std::make_shared<std::atomic<size_t>>();
  connect_answering([sent_while_paused, credit = SocketMux::kMinCredit, open = false,
                     paused = false](ScriptedAgent& agent, const Segment& segment) mutable {
    constexpr size_t kSize = 16 << 10;
    open |= segment.kind == Segment::Kind::kData;
    if (segment.kind == Segment::Kind::kPause || segment.kind == Segment::Kind::kResume) {
      paused = segment.kind == Segment::Kind::kPause;
      *sent_while_paused = 0;
    }
    for (credit += segment.credit; open && credit >= kSize + SocketMux::kSegmentCost;) {
      credit -= kSize + SocketMux::kSegmentCost;
      if (agent.emit(data(kSize)) && paused) *sent_while_paused += kSize;
    }
  });
  expect_reset_because("its pause");
  EXPECT_LE(*sent_while_paused, 2 * Window::kMaxSize);
}

TEST_F(LyingTunnelTest, WhatCannotBeTrueIsRefused) {
  connect_answering([](ScriptedAgent& agent, const Segment& segment) {
    if (segment.kind != Segment::Kind::kData) return;
    agent.emit(msg::AgentSegment{{Segment::Kind::kEnd, 1}});
    agent.emit(data(1));
  });
  // The end was orderly, so only a write shows the client that the connection is gone.
  for (int i = 0; i < 2000 && write_all(client_.get(), "x"); ++i) std::this_thread::sleep_for(10ms);
  expect_reset_because("after its end");

  connect_answering([](ScriptedAgent& agent, const Segment& segment) {
    if (segment.kind == Segment::Kind::kData)
      agent.emit(msg::AgentSegment{{static_cast<Segment::Kind>(77), 1}});
  });
  expect_reset_because("no known kind");
}

TEST_F(LyingTunnelTest, CreditThatIsNeverUsedUpDoesNotFillTheHost) {
  connect([](ScriptedAgent& agent, const Frame& request) {
    if (request.method != msg::ConnectPort::kMethod) return;
    while (agent.emit(msg::AgentSegment{{.kind = Segment::Kind::kCredit, .credit = UINT64_MAX}}))
      std::this_thread::sleep_for(1ms);
  });
  const std::string piece(kPieceSize, 'x');
  size_t sent = 0;
  while (sent < 256 << 20 && write_all(client_.get(), piece)) sent += piece.size();
  EXPECT_LT(sent, 64 << 20);
  expect_reset_because("does not take the data");
}

// An endless download on a simulated link. Returns its rate as a share of the link's, and how long
// a reply had to queue at worst, in round trips.
std::pair<double, double> simulate_download(double bytes_per_second, bool with_file_calls) {
  using Seconds = std::chrono::duration<double>;
  constexpr int kPieces = 2000;
  const auto piece_time =
      std::chrono::duration_cast<Clock::duration>(Seconds(kPieceSize / bytes_per_second));
  LinkStatus link{.round_trip_time = 40ms};
  const auto link_window = static_cast<size_t>(2 * 0.04 * bytes_per_second);
  DownloadWindow window;
  std::deque<std::pair<Clock::time_point, Window::Share>> under_way;
  Clock::time_point now;
  Clock::time_point wire_free;
  Clock::duration longest_queue{};
  for (int done = 0; done < kPieces; ++done) {
    if (with_file_calls) ++link.round_trips;
    while ((under_way.size() + 1) * kPieceSize <= window.size(link_window, link, now)) {
      wire_free = std::max(wire_free, now) + piece_time;
      under_way.emplace_back(wire_free + link.round_trip_time, window.granted(kPieceSize, now));
    }
    if (done > 100) longest_queue = std::max(longest_queue, wire_free - now);
    now = under_way.front().first;
    window.answered(under_way.front().second, link, now);
    under_way.pop_front();
  }
  return {Seconds(kPieces * piece_time) / now.time_since_epoch(),
          Seconds(longest_queue) / link.round_trip_time};
}

TEST(DownloadWindow, FillsTheLinkAndGivesWayToFileCalls) {
  for (const double bytes_per_second : {12.5e6, 25e6}) {
    EXPECT_GT(simulate_download(bytes_per_second, false).first, 0.95) << bytes_per_second;
    const auto [rate, queue] = simulate_download(bytes_per_second, true);
    EXPECT_GT(rate, 0.7) << bytes_per_second;
    EXPECT_LT(queue, 0.4) << bytes_per_second;
  }
}

}  // namespace
}  // namespace hermitfs
