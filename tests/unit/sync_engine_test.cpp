// The engine against a real agent, over a link that is cut at chosen moments.

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "agent/services.h"
#include "agent_thread.h"
#include "base/xdg.h"
#include "daemon/mount_mode.h"
#include "recorded_mirror.h"
#include "remotesync/sync_peer.h"
#include "sandbox/settings.h"
#include "scoped_variable.h"

namespace hermitfs::sync {
namespace {

namespace fs = std::filesystem;

// Passes all on, and gives a test its turn around each call that crosses the link.
class TamperedPeer final : public Peer {
 public:
  explicit TamperedPeer(Peer& real) : real_(real) {}

  std::function<void()> tamper = [] {};
  std::function<void()> before_publish = [] {};
  int64_t clock_skew_ns = 0;
  std::atomic<size_t> staged_batches = 0;
  size_t applied_deltas = 0;

  Result<Root> connect() override { return real_.connect(); }
  Result<Opening> open(const RuleSet& rules, const BucketSums& assumed) override {
    Opening opening = TRY(tampered(real_.open(rules, assumed)));
    opening.min_skew_ns += clock_skew_ns;
    opening.max_skew_ns += clock_skew_ns;
    return opening;
  }
  Status stage(std::vector<Delta> deltas) override {
    ++staged_batches;
    staged_batches.notify_all();
    return tampered(real_.stage(std::move(deltas)));
  }
  Status publish_stage() override {
    before_publish();
    return tampered(real_.publish_stage());
  }
  void caught_up() override { real_.caught_up(); }
  void close() override { real_.close(); }
  bool is_open() const override { return real_.is_open(); }
  bool is_busy() const override { return real_.is_busy(); }
  bool is_dirty() const override { return true; }
  Status scan(ScanMode scan_mode, std::vector<RelPath> rehash) override {
    return tampered(real_.scan(scan_mode, std::move(rehash)));
  }
  Status snapshot(const Snapshot& wanted) override { return real_.snapshot(wanted); }
  void release_snapshots(uint64_t number) override { real_.release_snapshots(number); }
  Status apply(std::vector<Delta> deltas) override {
    applied_deltas += deltas.size();
    return tampered(real_.apply(std::move(deltas)));
  }
  Result<std::optional<Report>> next_report() override { return tampered(real_.next_report()); }
  Future<ExtentData> read(std::vector<Extent> extents) override {
    return tampered(real_.read(std::move(extents)));
  }
  Future<Chunks> chunks(const ChunkQuery& query) override { return tampered(real_.chunks(query)); }
  Future<Done> precheck(const Delta& first) override { return tampered(real_.precheck(first)); }
  Future<Done> flush(std::vector<RelPath> paths) override {
    return tampered(real_.flush(std::move(paths)));
  }

 private:
  template <class T>
  T tampered(T result) {
    tamper();
    return result;
  }

  Peer& real_;
};

// A real agent whose connection can be cut from the test's thread.
class CuttableAgent {
 public:
  LinkOptions link_options(const Workbench& bench) {
    const auto dial = [this, &bench](const std::stop_token&) -> Result<std::unique_ptr<Channel>> {
      return std::make_unique<ThreadChannel>([this, &bench](int socket) {
        Agent agent(socket, socket, bench / "agent");
        agent.add(make_sync_service);
        use(socket);
        agent.run();
        use(-1);
      });
    };
    return {.dial = dial, .mount_key = "test", .root = bench / "box", .accept_new_root = true};
  }

  void cut() {
    const std::lock_guard lock(mutex_);
    ::shutdown(socket_, SHUT_RDWR);
  }

 private:
  void use(int socket) {
    const std::lock_guard lock(mutex_);
    socket_ = socket;
  }

  std::mutex mutex_;
  int socket_ = -1;
};

// What one mount of host/ and box/ has.
struct Session {
  Session(const Workbench& bench, CuttableAgent& agent)
      : link(agent.link_options(bench)), real_peer(link, "box", bench / "host") {
    real_peer.mirror([] {});
    EXPECT_TRUE(link.open());
    mirror.emplace(bench, peer, 1 << 30);
  }
  ~Session() { link.close(); }

  Link link;
  SyncPeer real_peer;
  TamperedPeer peer{real_peer};
  std::optional<RecordedMirror> mirror;
};

class SyncEngine : public testing::Test {
 protected:
  SyncEngine() {
    for (const char* folder : {"host", "box", "agent"}) fs::create_directory(bench_ / folder);
  }

  void remount() {
    session_.reset();
    session_.emplace(bench_, agent_);
  }
  Engine& engine() { return *session_->mirror->engine; }
  void run_barrier() {
    const Status settled = engine().run_barrier({.accept_deletes = true});
    ASSERT_TRUE(settled) << settled.error().message;
  }

  UsualUmask umask_;
  Workbench bench_;
  CuttableAgent agent_;
  std::optional<Session> session_;
};

TEST_F(SyncEngine, TimesCrossByTheClockOfTheSideThatGetsThem) {
  bench_.write("Makefile", "target: source; false\n");
  for (const std::chrono::nanoseconds gap : {5min, -5min}) {
    remount();
    session_->peer.clock_skew_ns = gap.count();
    const auto is_ahead_by_the_gap = [&](const std::string& name) {
      const auto ahead =
          fs::last_write_time(bench_ / "box" / name) - fs::last_write_time(bench_ / "host" / name);
      return std::chrono::abs(ahead - gap) < 10s;
    };
    bench_.write("host/source", std::to_string(gap.count()));
    run_barrier();
    EXPECT_TRUE(is_ahead_by_the_gap("source"));

    // As `make` would, by the sandbox's clock.
    bench_.write("box/target", std::to_string(gap.count()));
    const auto built = fs::last_write_time(bench_ / "box/source") + 1s;
    fs::last_write_time(bench_ / "box/target", built);
    run_barrier();
    run_barrier();
    EXPECT_TRUE(is_ahead_by_the_gap("target"));
    EXPECT_EQ(fs::last_write_time(bench_ / "box/target"), built);
    for (const char* side : {"host", "box"})
      EXPECT_EQ(bench_.run({"make", "-C", side, "-f", "../Makefile"}).status, 0) << side;
  }
}

TEST_F(SyncEngine, APushWhoseReplyWasLostIsNoConflict) {
  bench_.write("host/file", "first");
  remount();
  run_barrier();
  bench_.write("host/file", "second");
  ASSERT_TRUE(engine().push());
  // The reply has come, and is dropped unread.
  while (session_->peer.is_busy()) std::this_thread::sleep_for(1ms);
  session_->peer.close();
  ASSERT_EQ(bench_.listing("box"), (Workbench::Listing{{"file", "second"}}));
  bench_.write("host/file", "third");
  run_barrier();
  EXPECT_EQ(bench_.listing("box"), (Workbench::Listing{{"file", "third"}}));
}

// More paths than one part of the first scan takes.
void write_large_tree(Workbench& bench, const std::string& side) {
  for (int i = 0; i < 4400; ++i) bench.write(fmt::format("{}/d{}/e{}/f{}", side, i % 40, i % 3, i));
}

TEST_F(SyncEngine, ALargeSeedSurvivesACut) {
  write_large_tree(bench_, "host");
  remount();
  bool is_first = true;
  const auto cut_once = [&](uint64_t, uint64_t) {
    if (!std::exchange(is_first, false)) return;
    session_->peer.staged_batches.wait(0);
    agent_.cut();
  };
  ASSERT_TRUE(engine().run_barrier({.progress = cut_once}));
  EXPECT_TRUE(bench_.listing("box") == bench_.listing("host"));
  EXPECT_EQ(engine().problems().take_notices().lines, std::vector<std::string>());
}

TEST_F(SyncEngine, ASeedCarriesNewFoldersAndTheMergeBringsTheRest) {
  write_large_tree(bench_, "host");
  bench_.write("host/.gitignore", "*.log\n");
  bench_.write("host/d0/secret.log", "stays");
  bench_.write("host/d0/large", std::string(kBatchBytes + 1, 'x'));
  bench_.write("host/d0/locked/file", "text");
  bench_.write("host/shared/mine", "mine");
  bench_.write("host/top", "top");
  bench_.link("host/d0/link", bench_ / "host/top");
  bench_.link("host/d0/outside", "/etc/passwd");
  bench_.write("box/shared/.theirs", "theirs");
  fs::permissions(bench_ / "host/d0/locked", fs::perms(0555));
  remount();
  session_->peer.clock_skew_ns = std::chrono::nanoseconds(1h).count();
  session_->peer.before_publish = [this] {
    EXPECT_FALSE(fs::exists(bench_ / "box/d0"));
    bench_.write("host/d1/e1/f1", "edited meanwhile");
    fs::remove(bench_ / "host/d2/e2/f2");
  };
  run_barrier();

  Workbench::Listing expected = bench_.listing("host");
  expected.erase("d0/secret.log");
  expected.erase("d0/outside");
  expected["d0/link"] = "-> ../top";
  expected["shared/.theirs"] = "theirs";
  EXPECT_TRUE(bench_.listing("box") == expected);
  EXPECT_EQ(expected["d1/e1/f1"], "edited meanwhile");
  EXPECT_FALSE(expected.contains("d2/e2/f2"));
  EXPECT_LT(session_->peer.applied_deltas, 10U);
  EXPECT_EQ(fs::status(bench_ / "box/d0/locked").permissions(), fs::perms(0555));
  EXPECT_GT(fs::last_write_time(bench_ / "box/d3/e0/f3"),
            fs::last_write_time(bench_ / "host/d3/e0/f3") + 30min);

  // The seeded files are watched, and count as the host's own for the wipe guard.
  bench_.write("box/d3/e0/f3", "from the sandbox");
  for (int i = 4; i < 40; ++i) fs::remove_all(bench_ / fmt::format("box/d{}", i));
  ASSERT_TRUE(engine().run_barrier({.scan_mode = ScanMode::kBarrier}));
  EXPECT_EQ(*read_file(bench_ / "host/d3/e0/f3", 99), "from the sandbox");
  EXPECT_TRUE(engine().wipe_guard().state().holding);
}

TEST_F(SyncEngine, ASeedReplacesNothingThatTheSandboxMadeMeanwhile) {
  write_large_tree(bench_, "host");
  bench_.write("box/.hermitfs-0000000000000800.tmp/.hermitfs-seed-killed/d0/file");
  remount();
  session_->peer.before_publish = [this] {
    bench_.write("box/d2/theirs", "theirs");
    bench_.write("host/d1/e1/f1", "edited meanwhile");  // d1 is published before d2 fails
  };
  run_barrier();
  EXPECT_TRUE(bench_.listing("box") == bench_.listing("host"));
  EXPECT_EQ(*read_file(bench_ / "box/d2/theirs", 99), "theirs");
  EXPECT_EQ(*read_file(bench_ / "box/d1/e1/f1", 99), "edited meanwhile");
  EXPECT_EQ(engine().problems().take_notices().lines, std::vector<std::string>());
}

TEST_F(SyncEngine, ALargeTreeThatBothSidesHadIsNotCalledTheSandboxsOwn) {
  write_large_tree(bench_, "host");
  write_large_tree(bench_, "box");
  remount();
  run_barrier();
  EXPECT_EQ(engine().problems().take_notices().lines, std::vector<std::string>());
}

TEST_F(SyncEngine, AFileThatKeepsChangingHoldsUpNoDeletion) {
  bench_.write("host/doomed", "doomed");
  remount();
  run_barrier();
  fs::remove(bench_ / "box/doomed");
  session_->peer.tamper = [this, version = 0]() mutable {
    bench_.write("next", std::to_string(++version) + std::string(kBatchBytes, 'x'));
    fs::rename(bench_ / "next", bench_ / "box/busy");
  };
  session_->peer.tamper();
  run_barrier();
  EXPECT_FALSE(fs::exists(bench_ / "host/doomed"));
  const Problems::Notices news = engine().problems().take_notices();
  EXPECT_FALSE(news.in_sync);
  EXPECT_TRUE(news.lines.at(0).ends_with("such as busy"));
}

TEST_F(SyncEngine, AModeFromOneSideMergesWithContentFromTheOther) {
  bench_.write("host/file", "old");
  remount();
  run_barrier();
  fs::permissions(bench_ / "host/file", fs::perms::owner_all);
  bench_.write("box/file", "new");
  run_barrier();
  for (const char* side : {"host", "box"}) {
    EXPECT_EQ(bench_.listing(side), (Workbench::Listing{{"file", "new"}}));
    EXPECT_EQ(fs::status(bench_ / side / "file").permissions(), fs::perms::owner_all);
  }
}

TEST_F(SyncEngine, NothingGoesUpWhileTheRulesAreBeingSaved) {
  bench_.write("host/.hermitignore", "secret\n");
  bench_.write("host/secret", "secret");
  remount();
  run_barrier();
  fs::rename(bench_ / "host/.hermitignore", bench_ / "backup");
  ASSERT_TRUE(engine().watch_host() && engine().run_background());
  fs::rename(bench_ / "backup", bench_ / "host/.hermitignore");
  run_barrier();
  EXPECT_FALSE(fs::exists(bench_ / "box/secret"));
}

TEST_F(SyncEngine, TheCachesOfARootThatIsTheHomeStayOnTheirSides) {
  for (const std::string side : {"host", "box"}) bench_.write(side + "/.cache/" + side);
  const std::string home = *home_folder();
  ::setenv("HOME", (bench_ / "box").c_str(), 1);
  remount();
  run_barrier();
  bench_.write("box/.bash_history");
  run_barrier();
  session_.reset();
  ::setenv("HOME", home.c_str(), 1);
  EXPECT_EQ(bench_.listing("host"), (Workbench::Listing{{".cache", "/"}, {".cache/host", ""}}));
  EXPECT_EQ(bench_.listing("box/.cache"), (Workbench::Listing{{"box", ""}}));
}

TEST_F(SyncEngine, ANewHostFolderDeletesNothingInTheSandbox) {
  bench_.write("host/file", "work");
  remount();
  run_barrier();
  fs::rename(bench_ / "host", bench_ / "moved");
  fs::create_directory(bench_ / "host");
  EXPECT_EQ(engine().run_barrier({}).code(), ESTALE);
  remount();
  run_barrier();
  EXPECT_EQ(bench_.listing("box"), (Workbench::Listing{{"file", "work"}}));
}

TEST_F(SyncEngine, ALinkThatRestsIsWokenOnlyForTheHostsChanges) {
  LinkOptions options = agent_.link_options(bench_);
  options.linger = 300ms;
  Link link(options);
  const MountRequest request{.settings = {.workspace = {bench_ / "host"}}};
  const ScopedVariable state("XDG_STATE_HOME", bench_ / "state");
  const ScopedVariable cache("XDG_CACHE_HOME", bench_ / "cache");
  Settings settings;
  ASSERT_TRUE(resolve_settings(settings, "box:work"));  // it is never dialled
  const auto sandbox = Sandbox::acquire(settings, bench_ / "mount", [](const std::string&) {});
  ASSERT_TRUE(sandbox) << sandbox.error().message;
  const auto mirror = std::move(*create_mirror_mode(link, request, **sandbox));
  struct : ProgressSink {
    void notice(const std::string&) override {}
    void progress(const ProgressUpdate&) override {}
  } unheard;
  ASSERT_TRUE(link.open() && mirror->start(unheard));
  const auto await_rest = [&] {
    while (link.status().state != LinkStatus::State::kResting) std::this_thread::sleep_for(10ms);
  };
  await_rest();
  const uint64_t connections = link.status().connections;
  bench_.write("host/.env", "stays home");
  std::this_thread::sleep_for(1200ms);
  EXPECT_EQ(link.status().connections, connections);
  bench_.write("host/file");
  while (!fs::exists(bench_ / "box/file")) std::this_thread::sleep_for(10ms);
  await_rest();
  link.close();
}

// Random edits on both sides, between passes of every kind, with cuts and remounts.
class SyncProperty : public SyncEngine, public testing::WithParamInterface<int> {
 protected:
  using Contents = std::set<std::string>;

  bool one_in(unsigned chances) { return random_() % chances == 0; }

  fs::path any_path(const char* side) {
    fs::path path = bench_ / side;
    do path /= std::string(1, static_cast<char>('a' + random_() % 3));
    while (one_in(2) && fs::is_directory(fs::symlink_status(path)));
    return path;
  }

  void edit(const char* side) {
    const fs::path path = any_path(side);
    const bool is_file = fs::is_regular_file(fs::symlink_status(path));
    std::error_code refused;
    switch (random_() % 10) {
      case 0:
        fs::remove_all(path);
        break;
      case 1:
      case 2:
        if (!fs::is_directory(fs::symlink_status(path))) fs::remove(path);
        fs::create_directory(path);
        break;
      case 3:
        fs::rename(path, any_path(side), refused);
        break;
      case 4:
        fs::remove_all(path);
        fs::create_symlink(one_in(2) ? "x" : "y", path);
        break;
      case 5:
        if (is_file) fs::permissions(path, one_in(2) ? fs::perms(0600) : fs::perms(0755));
        break;
      default:
        if (!is_file) fs::remove_all(path);
        bench_.write(
            path, "edit " + std::to_string(++edits_) + std::string(one_in(8) ? 300'000 : 1, '.'));
    }
  }

  Contents contents(const char* folder) const {
    Contents found;
    for (const auto& [path, content] : bench_.listing(folder))
      if (content.starts_with("edit ")) found.insert(content.substr(0, content.find('.')));
    return found;
  }

  Contents stored_contents() {
    history::Store& store = session_->mirror->history->store();
    Contents found;
    const auto stored = store.list();
    for (const history::StoredContent& content : *stored) {
      const std::string start = *history::ContentReader(store, content.id).read(0, 20);
      found.insert(start.substr(0, start.find('.')));
    }
    return found;
  }

  // Each path with its content, mode and, for a file, time.
  Workbench::Listing portrait(const char* side) const {
    Workbench::Listing found = bench_.listing(side);
    for (auto& [path, what] : found) {
      const fs::file_status status = fs::symlink_status(bench_ / side / path);
      what = what.substr(0, 20) + " " + std::to_string(static_cast<int>(status.permissions()));
      if (fs::is_regular_file(status))
        what += " " + std::to_string(
                          fs::last_write_time(bench_ / side / path).time_since_epoch().count());
    }
    return found;
  }

  void pass() {
    session_->peer.tamper = [this] {
      if (one_in(25)) agent_.cut();
    };
    const unsigned kind = random_() % 3;
    const Status passed = kind == 0   ? engine().push()
                          : kind == 1 ? engine().run_barrier({.scan_mode = ScanMode::kBarrier})
                                      : engine().watch_host();
    EXPECT_TRUE(passed && engine().run_background());
    // The agent must be at rest before the test looks at its tree.
    session_->peer.tamper = [] {};
    EXPECT_TRUE(engine().push_and_wait());
  }

  void check_that_nothing_is_lost(const std::function<void()>& sync) {
    const Contents on_host = contents("host");
    const Contents in_sandbox = contents("box");
    ever_on_host_.merge(contents("host"));
    session_->mirror->recorder->cut();
    sync();
    ever_on_host_.merge(contents("host"));
    Contents kept = contents("host");
    kept.merge(stored_contents());
    for (const std::string& content : on_host) ASSERT_TRUE(kept.contains(content)) << content;
    kept.merge(contents("box"));
    for (const std::string& content : in_sandbox)
      ASSERT_TRUE(kept.contains(content) || ever_on_host_.contains(content)) << content;
  }

  std::mt19937 random_{static_cast<unsigned>(GetParam())};
  int edits_ = 0;
  Contents ever_on_host_;
};

TEST_P(SyncProperty, TheTreesConvergeAndNothingIsLost) {
  remount();
  run_barrier();
  for (int round = 0; round < 40 && !HasFailure(); ++round) {
    for (unsigned edits = random_() % 8; edits > 0; --edits) edit(one_in(2) ? "host" : "box");
    if (one_in(6)) remount();
    check_that_nothing_is_lost([this] { pass(); });
    if (!one_in(5)) continue;
    check_that_nothing_is_lost([this] { run_barrier(); });
    EXPECT_EQ(portrait("host"), portrait("box")) << "in round " << round;
    EXPECT_EQ(engine().pending(), 0U);
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, SyncProperty, testing::Range(0, 5));

}  // namespace
}  // namespace hermitfs::sync
