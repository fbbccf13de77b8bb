#include <fcntl.h>
#include <gtest/gtest.h>
#include <malloc.h>

#include <future>
#include <random>

#include "base/text.h"
#include "remotefs/remote_tree.h"
#include "scripted_agent.h"
#include "wire/file_messages.h"

namespace hermitfs {
namespace {

using Lie = std::function<void(ScriptedAgent&, uint64_t id)>;

const Attr kSomeFile{.id = {0, 2}, .mode = S_IFREG | 0644, .links = 1, .size = 4, .owned = true};
const Attr kSomeFolder{.id = {0, 1}, .mode = S_IFDIR | 0755};

class LyingAgentTest : public testing::Test {
 protected:
  ~LyingAgentTest() override { hang_up(); }

  void hang_up() {
    if (link_) link_->close();
    tree_.reset();
  }

  void connect(const ScriptedAgent::Script& script, Clock::duration silence = 15s) {
    hang_up();
    link_.emplace(LinkOptions{.dial = ScriptedAgent::dialer(script), .silence_timeout = silence});
    ASSERT_TRUE(link_->open());
    tree_ = RemoteTree::create(*link_, "");
  }

  // Lists the root, which `lie` answers, and expects the agent to be refused for `why`.
  void expect_refused(const Lie& lie, const std::string& why) {
    connect([lie](ScriptedAgent& agent, const Frame& request) {
      if (request.method == msg::List::kMethod) lie(agent, request.id);
    });
    EXPECT_EQ(tree_->list({}).code(), EIO) << why;
    const LinkStatus status = link_->status();
    EXPECT_EQ(status.state, LinkStatus::State::kDown);
    EXPECT_NE(status.problem.find(why), std::string::npos) << status.problem;
  }

  static Lie listing_of(std::vector<Entry> entries) {
    return [entries = std::move(entries)](ScriptedAgent& agent, uint64_t id) {
      agent.emit(msg::Listing{.entries = entries, .watched = true, .attr = kSomeFolder});
      agent.reply(id, Done{});
    };
  }

  std::optional<Link> link_;
  std::unique_ptr<RemoteTree> tree_;
};

TEST_F(LyingAgentTest, NamesThatCouldEscapeAreRefused) {
  for (const std::string& name :
       std::vector<std::string>{"..", ".", "", "a/b", "../../etc", std::string("a\0b", 3)})
    expect_refused(listing_of({{name, kSomeFile}}), "a name is empty");
}

TEST_F(LyingAgentTest, DuplicateEntriesShowOnce) {
  const Lie lie = listing_of({{"a", kSomeFile}, {"a", kSomeFolder}, {"a", kSomeFile}});
  connect([lie](ScriptedAgent& agent, const Frame& request) { lie(agent, request.id); });
  EXPECT_EQ(tree_->list({})->size(), 1U);
}

TEST_F(LyingAgentTest, AbsurdLengthsAndDepthsAreRefused) {
  expect_refused(listing_of({{std::string(256, 'x'), kSomeFile}}), "longer than 255");
  expect_refused(listing_of({{"a", {.mode = S_IFLNK, .target = std::string(5000, 'x')}}}),
                 "longer than 4095");
  expect_refused([](ScriptedAgent& agent, uint64_t) { agent.send_bytes(std::string(24, '\xff')); },
                 "limit of 2 MiB");
  expect_refused(
      [](ScriptedAgent& agent, uint64_t) {
        std::string deep = "a";
        while (deep.size() < 100'000) deep += "/a";
        const std::string payload = encode(Entry{deep});  // its first field, like a Listing's
        agent.send({Frame::Kind::kEvent, msg::Listing::kMethod}, FrameBody::pack(payload, true));
      },
      "longer than 4095");
}

TEST_F(LyingAgentTest, ACompressionBombIsNotOpened) {
  expect_refused(
      [](ScriptedAgent& agent, uint64_t id) {
        agent.send({.kind = Frame::Kind::kReply, .id = id},
                   FrameBody::pack(std::string(64 << 20, '\0'), true));
      },
      "limit of 2 MiB");
}

TEST_F(LyingAgentTest, AnEndlessListingIsCutOff) {
  expect_refused(
      [](ScriptedAgent& agent, uint64_t) {
        // Long targets reach the limit, which is on memory, with few entries.
        msg::Listing page{.more = true};
        page.entries.assign(400, {"", {.mode = S_IFLNK, .target = std::string(4000, 'x')}});
        uint64_t count = 0;
        do {
          for (Entry& entry : page.entries) entry.name = std::to_string(++count);
          ASSERT_LT(::mallinfo2().uordblks, size_t{768} << 20);
        } while (agent.emit(page));
      },
      "a listing is longer than the limit");
}

TEST_F(LyingAgentTest, WhatNobodyAskedForIsRefused) {
  expect_refused([](ScriptedAgent& agent, uint64_t id) { agent.reply(id + 100, Done{}); },
                 "answers no request");
  expect_refused(
      [](ScriptedAgent& agent, uint64_t) {
        agent.send(
            {Frame::Kind::kRequest, msg::Prefetch::kMethod, 1},
            FrameBody::pack(encode(msg::Prefetch{.blocks = {{*RelPath::parse(".env")}}}), false));
      },
      "the agent made a request");
  expect_refused(
      [](ScriptedAgent& agent, uint64_t) {
        agent.send({Frame::Kind::kEvent, 0x7777}, FrameBody::pack("", false));
      },
      "no known kind");
}

TEST_F(LyingAgentTest, RepliesToWhatItHasNotReadAreRefused) {
  const auto queued = std::make_shared<std::promise<void>>();
  connect([go = queued->get_future().share()](ScriptedAgent& agent, const Frame& request) {
    if (request.method != msg::Barrier::kMethod) return;
    go.wait();
    agent.reply(request.id + 1, msg::Effects{});
    std::this_thread::sleep_for(500ms);
  });
  msg::FileOp write{.data = std::string(kMaxMessageSize - 1000, 0)};
  std::ranges::generate(write.data, std::minstd_rand());
  link_->start(msg::Barrier{});
  const auto written = link_->start(write);
  queued->set_value();
  EXPECT_EQ(written.take().code(), EIO);
  EXPECT_NE(link_->status().problem.find("before its request was sent"), std::string::npos);
}

TEST_F(LyingAgentTest, AFloodOfEventsIsNotKept) {
  connect([](ScriptedAgent& agent, const Frame& request) {
    if (request.method == msg::List::kMethod) return listing_of({})(agent, request.id);
    msg::Changes flood;
    for (int batch = 0; batch < 100 && request.method == msg::Barrier::kMethod; ++batch) {
      flood.changes.clear();
      for (int i = 0; i < 1000; ++i)
        flood.changes.push_back({*RelPath::parse(std::to_string(batch) + "/" + std::to_string(i)),
                                 kSomeFile, true, true});
      agent.emit(flood);
    }
    agent.reply(request.id, Done{});
  });
  ASSERT_TRUE(tree_->list({}));
  const size_t before = ::mallinfo2().uordblks;
  ASSERT_TRUE(link_->call(msg::Barrier{}));
  EXPECT_LT(::mallinfo2().uordblks, before + (4 << 20));
  EXPECT_TRUE(tree_->list({})->empty());
}

TEST_F(LyingAgentTest, ExtendedAttributesStayInTheirNamespaceAndLimits) {
  Xattrs too_many;
  for (char name = 'a'; name <= 'z'; ++name)
    too_many.push_back({std::string("user.") + name, std::string(60'000, 'x')});
  const Xattrs honest = {{"user.a", "1"}};
  for (const Xattrs& answer :
       {honest, too_many, Xattrs{{"security.capability", "x"}},
        Xattrs{{std::string("user.a\0trusted.b", 16)}}, Xattrs{{"user." + std::string(251, 'x')}},
        Xattrs{{"user.a", std::string(65537, 'x')}}, Xattrs{{"user.a"}, {"user.a"}},
        Xattrs{{"user.a", "", ENOSYS}}}) {
    connect([answer](ScriptedAgent& agent, const Frame& request) {
      Attr file = kSomeFile;
      file.xattr_digest = 1;
      if (request.method == msg::List::kMethod) listing_of({{"f", file}})(agent, request.id);
      if (request.method == msg::GetXattrs::kMethod) agent.reply(request.id, answer);
    });
    EXPECT_EQ(tree_->xattrs(*RelPath::parse("f")).code(), answer == honest ? 0 : EIO);
  }
}

TEST_F(LyingAgentTest, ItsTextCannotSteerATerminal) {
  connect([](ScriptedAgent& agent, const Frame& request) {
    agent.send({.kind = Frame::Kind::kFailure, .id = request.id},
               FrameBody::pack(encode(msg::Failure{ENOSYS, "\x1b]0;title\a"}), false));
  });
  const Error error = tree_->make(*RelPath::parse("a"), S_IFDIR).error();
  EXPECT_EQ(error.message, "\\x1b]0;title\\x07");
  EXPECT_EQ(error.code, EIO);  // ENOSYS would have the kernel report success from then on
}

TEST_F(LyingAgentTest, AnsweringOnlyPingsDoesNotHoldACallerForEver) {
  connect(
      [](ScriptedAgent& agent, const Frame& request) {
        if (request.method == msg::Ping::kMethod) agent.reply(request.id, Done{});
      },
      1s);
  EXPECT_EQ(link_->call(msg::Barrier{}, {.deadline = 1s}).code(), EIO);
}

}  // namespace
}  // namespace hermitfs
