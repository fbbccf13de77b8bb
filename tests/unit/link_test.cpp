#include "wire/link.h"

#include <fcntl.h>

#include <random>

#include "agent/services.h"
#include "remotefs/remote_tree.h"
#include "scripted_agent.h"
#include "wire/window.h"
#include "workbench.h"

namespace hermitfs {
namespace {

bool comes_true(const std::function<bool()>& condition) {
  for (const auto until = Clock::now() + 30s; Clock::now() < until;
       std::this_thread::sleep_for(1ms))
    if (condition()) return true;
  return false;
}

// A RemoteTree on a real agent, whose connection can be cut at any moment.
class LinkTest : public testing::Test {
 protected:
  LinkTest() { bench_.write("root/old", "old"); }
  ~LinkTest() override {
    if (link_) link_->close();
  }

  void connect(LinkOptions options = {}) {
    options.root = bench_ / "root";
    options.dial = [this](const std::stop_token&) -> Result<std::unique_ptr<Channel>> {
      auto channel = start_agent<make_file_service>(bench_.root());
      const std::lock_guard lock(mutex_);
      socket_ = UniqueFd(::dup(channel->read_fd()));
      return channel;
    };
    link_.emplace(std::move(options));
    link_->on_disconnected([this] { cut(); });
    ASSERT_TRUE(link_->open());
    tree_ = RemoteTree::create(*link_, "");
  }

  void cut() {
    const std::lock_guard lock(mutex_);
    ::shutdown(socket_.get(), SHUT_RDWR);
  }

  std::string read(const std::string& name) {
    const auto file = tree_->open(Workbench::rel(name), {});
    return file ? *(*file)->read(0, 1 << 20) : file.error().message;
  }

  bool reaches(LinkStatus::State state) {
    return comes_true([&] { return link_->status().state == state; });
  }

  UsualUmask umask_;
  Workbench bench_;
  std::mutex mutex_;
  UniqueFd socket_;
  std::optional<Link> link_;
  std::unique_ptr<RemoteTree> tree_;
};

TEST_F(LinkTest, NothingIsLostOrRepeatedUnderRandomCuts) {
  connect();
  std::jthread cutter([this](const std::stop_token& stop) {
    std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
    for (uint64_t last = 0; !stop.stop_requested();) {
      const uint64_t current = link_->connection();
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
      if (current != 0 && std::exchange(last, current) != current) cut();
    }
  });
  const auto at = [](const std::string& name) { return Workbench::rel(name); };
  const auto log = std::move(*tree_->open(at("log"), {O_WRONLY | O_CREAT | O_EXCL, 0444}));
  ASSERT_TRUE(tree_->make(at("left"), S_IFDIR | 0755));
  ASSERT_TRUE(tree_->symlink(at("right"), "old"));
  std::string logged;
  for (int round = 0; link_->status().connections < 100; ++round) {
    const std::string line = std::to_string(round) + "\n";
    ASSERT_TRUE(log->append(line));
    logged += line;
    const auto file = tree_->open(at("new"), {O_WRONLY | O_CREAT | O_EXCL, 0644});
    ASSERT_TRUE(file) << file.error().message;
    ASSERT_TRUE((*file)->write(0, line) && (*file)->flush());
    ASSERT_TRUE(tree_->rename(at("new"), at("old"), 0));
    ASSERT_EQ(read("old"), line);
    ASSERT_TRUE(tree_->rename(at("left"), at("right"), RENAME_EXCHANGE));
    ASSERT_EQ(tree_->stat(at("right"))->is_folder(), round % 2 == 0);
  }
  ASSERT_TRUE(log->flush());
  EXPECT_EQ(*read_file(bench_ / "root/log", SIZE_MAX), logged);
}

TEST_F(LinkTest, AReplacedRootIsNeverWrittenTo) {
  connect();
  EXPECT_EQ(read("old"), "old");
  std::filesystem::rename(bench_ / "root", bench_ / "away");
  bench_.write("root/other");
  cut();
  EXPECT_EQ(tree_->make(Workbench::rel("made"), S_IFDIR | 0755).code(), ESTALE);
  ASSERT_TRUE(reaches(LinkStatus::State::kDown));
  EXPECT_EQ(tree_->stat(Workbench::rel("old")).code(), ESTALE);
  EXPECT_EQ(bench_.listing("root"), (Workbench::Listing{{"other", ""}}));
}

TEST_F(LinkTest, RestsWhenIdleAndTrustsNothingAfterwards) {
  connect({.linger = 50ms, .rest_gap = 1ms});
  EXPECT_EQ(read("old"), "old");
  ASSERT_TRUE(reaches(LinkStatus::State::kResting));
  const uint64_t connections = link_->status().connections;
  EXPECT_TRUE(tree_->stat({}) && tree_->space());
  EXPECT_EQ(link_->status().state, LinkStatus::State::kResting);

  bench_.write("root/old", "new");
  // The state changes a moment before the tree hears of it. With no agent, only that ends the wait.
  for (int tries = 0; tries < 500 && read("old") != "new"; ++tries) ::usleep(10'000);
  EXPECT_EQ(read("old"), "new");
  EXPECT_GT(link_->status().connections, connections);
}

TEST_F(LinkTest, LeavesGapsWhileBusyButNotUnderAnUnlinkedFile) {
  connect({.linger = 1h, .max_open = 50ms, .rest_gap = 1ms});
  const auto file = std::move(*tree_->open(Workbench::rel("old"), {.flags = O_RDWR}));
  const auto work = [&] { return file->append("x") && file->flush(); };
  ASSERT_TRUE(comes_true([&] { return !work() || link_->status().connections > 3; }));

  ASSERT_TRUE(tree_->unlink(Workbench::rel("old")));
  const uint64_t held = link_->connection();
  std::this_thread::sleep_for(500ms);
  EXPECT_TRUE(work());
  EXPECT_EQ(link_->connection(), held);
}

TEST(Link, FailsAtOnceAfterATimeoutAndComesBackByItself) {
  std::atomic<bool> frozen = true;
  Link link({.dial = ScriptedAgent::dialer([&](ScriptedAgent& agent, const Frame& request) {
               if (!frozen) agent.reply(request.id, Done{});
             }),
             .silence_timeout = 300ms});
  ASSERT_TRUE(link.open());
  EXPECT_EQ(link.call(msg::Barrier{}).code(), EIO);
  EXPECT_NE(link.status().problem.find("did not answer"), std::string::npos);
  frozen = false;
  EXPECT_TRUE(comes_true([&] { return static_cast<bool>(link.call(msg::Barrier{})); }));
}

TEST(Link, AnUploadCountsAsCompressedButAsAQuarterAtLeast) {
  Link link({.dial = ScriptedAgent::dialer([](ScriptedAgent&, const Frame&) {})});
  ASSERT_TRUE(link.open());
  const InterruptScope impatient([] { return true; });
  const msg::FileOp zeros{.data = std::string(kPieceSize, '\0')};
  size_t sent = 0;
  while (link.send(zeros, [](auto) {}, {.bulk = true})) sent += kPieceSize;
  EXPECT_GT(sent, 3 * link.window());
  EXPECT_LE(sent, 4 * link.window());
}

TEST(Link, WorkDuringTheFirstDialIsInterruptedByItsEnd) {
  Link link({.dial = [](const std::stop_token&) { return Error{EHOSTUNREACH, "no route"}; }});
  const Status opened = link.open([] { EXPECT_TRUE(comes_true(InterruptScope::interrupted)); });
  EXPECT_EQ(opened.code(), EHOSTUNREACH);
}

TEST(Link, ASlowReplyThatStillMovesIsAwaited) {
  Link link({.dial = ScriptedAgent::dialer([](ScriptedAgent& agent, const Frame& request) {
               if (request.method != msg::Barrier::kMethod) return;
               std::array<int, 2> pipe{};
               ASSERT_EQ(::pipe(pipe.data()), 0);
               const UniqueFd out(pipe[0]);
               FrameWriter writer;
               writer.push({.kind = Frame::Kind::kReply, .id = request.id},
                           FrameBody::pack("", false));
               ASSERT_TRUE(writer.flush(UniqueFd(pipe[1]).get()));
               const std::string reply = *read_all(out.get(), 100);
               for (const char byte : reply) {
                 std::this_thread::sleep_for(100ms);
                 agent.send_bytes({&byte, 1});
               }
             }),
             .silence_timeout = 1s});
  ASSERT_TRUE(link.open());
  EXPECT_TRUE(link.call(msg::Barrier{}));
  EXPECT_EQ(link.status().connections, 1U);
}

class JournalTest : public testing::Test {
 protected:
  using Trace = Journal::Trace;

  Result<std::unique_ptr<Journal>> start(uint64_t connection, uint64_t last_serial) {
    return Journal::take_over(bench_.root(), {.mount_key = "key",
                                              .incarnation = 7,
                                              .connection = connection,
                                              .last_serial = last_serial});
  }
  Result<bool> once(Journal& journal, uint64_t serial, const Status& outcome = {},
                    Trace trace = Trace::kUnclear) {
    return journal.once(
        serial, [&] { return ++applied_, outcome; }, [&] { return trace; });
  }

  Workbench bench_;
  int applied_ = 0;
};

TEST_F(JournalTest, ANewAgentFencesTheOldOneAndALateOne) {
  const auto old = std::move(*start(1, 0));
  const auto current = std::move(*start(3, 1));
  EXPECT_EQ(once(*old, 1).code(), ESTALE);
  EXPECT_EQ(start(2, 1).code(), ESTALE);
  EXPECT_EQ(applied_, 0);
  EXPECT_TRUE(*once(*current, 1));
}

TEST_F(JournalTest, ARequestSentAgainEndsAsItDidBefore) {
  const auto old = std::move(*start(1, 0));
  EXPECT_TRUE(*once(*old, 1));
  EXPECT_EQ(once(*old, 2, Error{EEXIST, ""}).code(), EEXIST);
  const auto current = std::move(*start(2, 3));
  EXPECT_FALSE(*once(*current, 1));
  EXPECT_EQ(once(*current, 2).code(), EEXIST);
  EXPECT_TRUE(*once(*current, 3));
  EXPECT_EQ(applied_, 3);
}

TEST_F(JournalTest, WhatCannotBeKnownIsAnError) {
  std::ignore = start(1, 0);
  std::filesystem::remove(bench_ / "key.journal");
  const auto current = std::move(*start(2, 1));
  EXPECT_EQ(once(*current, 1).code(), EIO);
  EXPECT_EQ(applied_, 0);
  EXPECT_TRUE(*once(*current, 2));
}

TEST_F(JournalTest, ARequestThatItsAgentDiedInIsSettledByLooking) {
  for (const uint64_t serial : {1, 2, 3})
    EXPECT_EXIT(std::ignore = (*start(1, 0))->once(serial, []() -> Status { ::_exit(9); }, {}),
                testing::ExitedWithCode(9), "");
  const auto current = std::move(*start(2, 3));
  EXPECT_FALSE(*once(*current, 1, {}, Trace::kApplied));
  EXPECT_TRUE(*once(*current, 2, {}, Trace::kNotApplied));
  EXPECT_EQ(once(*current, 3, {}, Trace::kUnclear).code(), EIO);
  EXPECT_EQ(applied_, 1);
}

// A sender that always has more, on a simulated link.
TEST(Window, FillsTheLinkAndKeepsItsQueueShort) {
  const struct {
    Clock::duration round_trip;
    double bytes_per_second;
  } links[] = {{20ms, 6.25e6}, {20ms, 25e6}, {20ms, 125e6}, {100ms, 6.25e6}};
  for (const auto& link : links) {
    const auto piece_time = std::chrono::duration_cast<Clock::duration>(
        std::chrono::duration<double>(kPieceSize / link.bytes_per_second));
    Window window;
    std::deque<std::pair<Clock::time_point, Window::Share>> under_way;
    Clock::time_point now;
    Clock::time_point wire_free;
    constexpr int kPieces = 2000;
    for (int done = 0; done < kPieces; ++done) {
      while (window.fits(kPieceSize)) {
        wire_free = std::max(wire_free, now) + piece_time;
        under_way.emplace_back(wire_free + link.round_trip, window.take(kPieceSize, now));
      }
      if (done > 100) {
        ASSERT_LE(wire_free - now, 2 * link.round_trip) << link.bytes_per_second;
      }
      now = under_way.front().first;
      window.give_back(under_way.front().second, now, link.round_trip);
      under_way.pop_front();
    }
    EXPECT_LT(now.time_since_epoch(), 1.1 * kPieces * piece_time) << link.bytes_per_second;
  }
}

}  // namespace
}  // namespace hermitfs
