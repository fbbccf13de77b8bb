// The sync engine against an agent that says what it likes.

#include <gtest/gtest.h>

#include "recorded_mirror.h"
#include "remotesync/sync_peer.h"
#include "scripted_agent.h"
#include "sync/engine.h"
#include "wire/sync_messages.h"
#include "workbench.h"

namespace hermitfs::sync {
namespace {

// Its first listing is empty, and it takes all that is sent. The lies come at the second sync.
class SyncLiar : public testing::Test {
 protected:
  explicit SyncLiar(const Workbench::Path& parent = testing::TempDir()) : bench_(parent) {
    bench_.write("host/.env", "secret");
    bench_.write("host/shared", "shared");
    bench_.write("outside/canary", "canary");
    bench_.link("host/out", bench_ / "outside");
    peer_.mirror([] {});
    EXPECT_TRUE(link_.open());
    mirror_.emplace(bench_, peer_, 1 << 20, EngineOptions{.listing_limit = 8 << 20});
    engine_ = mirror_->engine.get();
    EXPECT_TRUE(engine_->run_barrier({}));
    before_ = bench_.listing("host");
  }
  ~SyncLiar() override {
    link_.close();
    EXPECT_EQ(bench_.listing("host"), before_);
    EXPECT_EQ(bench_.listing("outside"), (Workbench::Listing{{"canary", "canary"}}));
    EXPECT_EQ(heard_.find("secret"), std::string::npos);
  }

  static Update claim(std::string path, Kind kind, const std::string& content = "") {
    Node node{.kind = kind, .mode = 0644};
    if (!node.has_content()) return {Workbench::rel(std::move(path)), node};
    node.size = content.size();
    node.digest = Digest::of(content);
    return {Workbench::rel(std::move(path)), node, content};
  }

  // The error's message, or else the notices.
  std::string sync_with(std::function<Report()> listing) {
    {
      const std::lock_guard lock(mutex_);
      listing_ = std::move(listing);
    }
    if (const Status settled = engine_->run_barrier({}); !settled) return settled.error().message;
    std::string told;
    for (const std::string& line : engine_->problems().take_notices().lines) told += line + '\n';
    return told;
  }
  std::string sync_with(const std::vector<Update>& updates) {
    return sync_with([=] { return Report{.updates = updates}; });
  }

  void answer(ScriptedAgent& agent, const Frame& request) {
    const std::lock_guard lock(mutex_);
    if (request.method == msg::SyncProbe::kMethod) {
      ++probes_;
      agent.reply(request.id, msg::SyncFacts{wall_clock_ns(), FileId{0, 1}});
    } else if (request.method == msg::SyncOpen::kMethod) {
      const msg::SyncOpen open = *decode<msg::SyncOpen>(request.payload);
      session_ = open.session;
      agent.reply(request.id, msg::SyncOpened{open.assumed});
    } else if (request.method == msg::SyncScan::kMethod) {
      for (; events_to_send_ > 0; --events_to_send_)
        agent.emit(msg::SyncUpdates{session_, listing_()});
      agent.reply(request.id, listing_());
    } else if (request.method == msg::SyncRead::kMethod) {
      agent.reply(request.id, ExtentData{data_});
    } else if (request.method == msg::SyncApply::kMethod) {
      heard_ += request.payload;
      const msg::SyncApply apply = *decode<msg::SyncApply>(request.payload);
      Report report;
      for (const Delta& delta : apply.deltas) report.outcomes.push_back({delta.wanted});
      agent.reply(request.id, report);
    } else {
      agent.reply(request.id, Done());
    }
  }

  static bool says(const std::string& text, std::string_view part) {
    return text.find(part) != std::string::npos;
  }

  Workbench bench_;
  Workbench::Listing before_;
  std::mutex mutex_;  // guards the script's state, down to heard_
  std::function<Report()> listing_;
  std::string data_;
  int events_to_send_ = 0;
  int probes_ = 0;
  uint64_t session_ = 0;
  std::string heard_;
  Link link_{
      {.dial = ScriptedAgent::dialer([this](auto& agent, auto& frame) { answer(agent, frame); }),
       .mount_key = "test"}};
  SyncPeer peer_{link_, "box", bench_ / "host"};
  std::optional<RecordedMirror> mirror_;
  Engine* engine_ = nullptr;
};

TEST_F(SyncLiar, GetsNothingPastTheRules) {
  const std::string told = sync_with(
      {claim(".GIT", Kind::kFolder), claim(".GIT/config", Kind::kFile, "x"),
       claim(".envrc", Kind::kFile, "x"), claim(".hermitignore", Kind::kFile, "!.env"),
       claim(".hermitfs-0123456789abcdef.tmp", Kind::kFile, "x"), claim("bare", Kind::kFolder),
       claim("bare/HEAD", Kind::kFile, "x"), claim("bare/objects", Kind::kFolder),
       claim("bare/refs", Kind::kFile), claim("absolute", Kind::kSymlink, "/etc"),
       claim("climbing", Kind::kSymlink, "../outside"),
       claim("nul", Kind::kSymlink, std::string("..\0x", 4)),
       claim("guarded", Kind::kSymlink, ".env"), claim("out", Kind::kFolder),
       claim("out/canary", Kind::kFile, "x"), claim("shared/below", Kind::kFile, "x")});
  EXPECT_PRED2(says, told, "left out: .env, .envrc, .GIT");
  EXPECT_PRED2(says, told, "held: .hermitignore, bare");
  for (const char* name : {"absolute", "climbing", "nul", "guarded"})
    EXPECT_PRED2(says, told, std::string("held: ") + name);
}

TEST_F(SyncLiar, CannotAskForWhatIsLeftOut) {
  Update same_as_secret = claim("copy", Kind::kFile, "secret");
  same_as_secret.content.reset();
  EXPECT_PRED2(says, sync_with({claim(".env", Kind::kFile, "older"), same_as_secret}),
               "not synced: copy");
  sync_with({{Workbench::rel(".env"), Node()}});
}

TEST_F(SyncLiar, BytesThatDoNotMatchTheirDigestAreNotStored) {
  Update edit = claim("shared", Kind::kFile, "promised");
  edit.content = data_ = "PROMISED";
  EXPECT_PRED2(says, sync_with({edit}), "do not match their digest");
}

TEST_F(SyncLiar, MoreBytesThanWereAskedForAreRefused) {
  Update file = claim("new", Kind::kFile, "short");
  file.content.reset();
  data_ = std::string(1 << 20, 'x');
  EXPECT_PRED2(says, sync_with({file}), "other data than was asked for");
}

TEST_F(SyncLiar, ImpossibleFilesAreRefused) {
  for (const Node& node : {Node{Kind::kFile, 0, 04755}, Node{Kind::kFile, 0, 0644, UINT64_MAX},
                           Node{Kind::kSymlink, 0, 0, 1 << 20}, Node{static_cast<Kind>(99)}}) {
    ASSERT_TRUE(engine_->push());
    EXPECT_PRED2(says, sync_with({{Workbench::rel("\x1b[2J"), node}}), "size for \\x1b[2J");
  }
}

// A disk may have room for the largest file that sync takes; memory does not.
class SyncLiarInMemory : public SyncLiar {
 protected:
  SyncLiarInMemory() : SyncLiar("/dev/shm") {}
};

TEST_F(SyncLiarInMemory, AFileThatWouldFillTheDiskIsNotFetched) {
  const Node vast{Kind::kFile, 0, 0644, kMaxFileSize};
  EXPECT_PRED2(says, sync_with({{Workbench::rel("vast"), vast}}), "it would fill the disk");
}

TEST_F(SyncLiar, EndlessListingsEnd) {
  int count = 0;
  const auto ever_new = [&] {
    Report report{.more = true};
    while (report.updates.size() < 4096)
      report.updates.push_back(claim(std::to_string(++count), Kind::kFolder));
    return report;
  };
  EXPECT_PRED2(says, sync_with(ever_new), "more paths than the limit");
  ASSERT_TRUE(engine_->push());
  EXPECT_EQ(engine_->pending(), 0U);
  EXPECT_PRED2(says, sync_with([] { return Report{.more = true}; }), "more paths than the limit");
}

TEST_F(SyncLiar, AFloodOfUpdatesEnds) {
  events_to_send_ = 100;
  const Update bulky = claim(".envrc", Kind::kFile, std::string(1 << 20, 'x'));
  {
    const std::lock_guard lock(mutex_);
    listing_ = [=] { return Report{.updates = {bulky}}; };
  }
  ASSERT_TRUE(peer_.scan(ScanMode::kBackground, {}) && link_.call(msg::Barrier{}));
  EXPECT_PRED2(says, sync_with(std::vector<Update>()), "a flood of changes");
}

TEST_F(SyncLiar, IsProbedOnceForEachSession) {
  ASSERT_TRUE(engine_->push());
  peer_.close();
  ASSERT_TRUE(engine_->push());
  const std::lock_guard lock(mutex_);
  EXPECT_EQ(probes_, 2);
}

TEST_F(SyncLiar, AnOutcomeOfNothingIsRefused) {
  EXPECT_PRED2(says, sync_with([] { return Report{.outcomes = {{}}}; }), "nobody asked for");
}

}  // namespace
}  // namespace hermitfs::sync
