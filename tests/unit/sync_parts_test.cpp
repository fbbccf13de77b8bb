// The scan, the guarded apply, chunks and the stored formats, each by itself.

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/inotify.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <random>
#include <set>
#include <thread>

#include "base/codec.h"
#include "sync/background_sink.h"
#include "sync/baseline.h"
#include "sync/recovery.h"
#include "sync/replica.h"
#include "workbench.h"

namespace hermitfs::sync {
namespace {

namespace fs = std::filesystem;

class SyncReplica : public testing::Test {
 protected:
  using Paths = std::vector<std::string>;

  // Makes its move just before a change is made.
  struct RacingHooks final : ApplyHooks {
    std::function<void()> race = [] {};
    int cancelled = 0;
    Status precheck(const Delta&) override { return {}; }
    Status before_change(const RelPath&, const Node&, const Node&, bool) override {
      return race(), Status();
    }
    void cancel() override { ++cancelled; }
  };

  SyncReplica() { fs::create_directory(bench_ / "tree"); }

  void start(bool with_inotify = true) {
    replica_.reset();
    const auto tree = *PinnedTree::pin(bench_ / "tree");
    rlimit usual{};
    ::getrlimit(RLIMIT_NOFILE, &usual);
    const rlimit starved{0, usual.rlim_max};
    if (!with_inotify) ::setrlimit(RLIMIT_NOFILE, &starved);
    replica_.emplace(tree, Rules(), bench_ / "digests", &hooks_);
    ::setrlimit(RLIMIT_NOFILE, &usual);
    ASSERT_EQ(replica_->index().fd() >= 0, with_inotify);
    changes();
  }

  Paths changes(ScanMode scan_mode = ScanMode::kBarrier) {
    EXPECT_TRUE(replica_->scan(scan_mode, {}));
    Paths found;
    while (const std::optional<Report> report = *replica_->next_report())
      for (const Update& update : report->updates) found.push_back(update.path.str());
    return found;
  }

  Node node(const char* path) { return replica_->index().records().at(Workbench::rel(path)).node; }

  int put(const char* path, const Node& expected, const std::string& content) {
    const Node wanted{Kind::kFile, 0, 0644, content.size(), 0, Digest::of(content)};
    return outcome({Workbench::rel(path), expected, wanted, true, true, content});
  }

  int outcome(const Delta& delta) {
    EXPECT_TRUE(replica_->apply({delta}));
    return replica_->take_outcomes().outcomes.at(0).code;
  }

  void edit_in_disguise(const char* path, const std::string& content) {
    const auto time = fs::last_write_time(bench_ / path);
    bench_.write(path, content);
    fs::last_write_time(bench_ / path, time);
  }

  static uint64_t bytes_read() {
    const std::string counts = *read_file("/proc/thread-self/io", 4096);
    return std::stoull(counts.substr(counts.find(' ')));
  }

  Workbench bench_;
  RacingHooks hooks_;
  std::optional<Replica> replica_;
};

TEST_F(SyncReplica, SeesEditsWithinOneTickWithOrWithoutWatches) {
  for (const bool with_inotify : {true, false}) {
    bench_.write("tree/d/file", "aaaa");
    start(with_inotify);
    for (int round = 1000; round < 1050; ++round) {
      edit_in_disguise("tree/d/file", std::to_string(round));
      ASSERT_EQ(changes(), Paths{"d/file"}) << with_inotify;
    }
    EXPECT_EQ(replica_->index().due().has_value(), !with_inotify);
  }
}

TEST_F(SyncReplica, AnOverflowFallsBackToAScan) {
  bench_.write("tree/a");
  bench_.write("tree/b");
  bench_.write("tree/d/gone");
  start();
  const int queue = std::stoi(*read_file("/proc/sys/fs/inotify/max_queued_events", 100));
  for (int event = 0; event <= queue; ++event)
    fs::permissions(bench_ / (event % 2 == 0 ? "tree/a" : "tree/b"), fs::perms::none,
                    fs::perm_options::add);
  fs::remove(bench_ / "tree/d/gone");
  bench_.write("tree/d/new");
  EXPECT_EQ(changes(), (Paths{"d/gone", "d/new"}));
  bench_.write("tree/d/later");
  EXPECT_EQ(changes(), Paths{"d/later"});
}

TEST_F(SyncReplica, ReadsAnUnchangedFileOnceAndForAll) {
  bench_.write("tree/large", std::string(1 << 20, 'x'));
  std::this_thread::sleep_for(50ms);
  start();
  const uint64_t before = bytes_read();
  changes(ScanMode::kFull);
  start();
  EXPECT_LT(bytes_read() - before, 100'000U);
  EXPECT_EQ(node("large").digest, Digest::of(std::string(1 << 20, 'x')));

  replica_.reset();
  edit_in_disguise("tree/large", std::string(1 << 20, 'y'));
  start();
  EXPECT_EQ(node("large").digest, Digest::of(std::string(1 << 20, 'y')));
}

TEST_F(SyncReplica, AMissingRootIsNotAnEmptyOne) {
  bench_.write("tree/file");
  start();
  fs::rename(bench_ / "tree", bench_ / "moved");
  fs::create_directory(bench_ / "tree");
  EXPECT_EQ(replica_->scan(ScanMode::kBarrier, {}).code(), ESTALE);
  EXPECT_TRUE(replica_->index().changed().empty());
}

TEST_F(SyncReplica, ATargetThatChangedSinceThePlanStays) {
  bench_.write("tree/file", "old");
  start();
  const Node planned = node("file");
  edit_in_disguise("tree/file", "new");
  bench_.write("tree/other", "new");
  EXPECT_EQ(put("file", planned, "synced"), kRaced);
  EXPECT_EQ(outcome({Workbench::rel("file"), planned, Node()}), kRaced);
  EXPECT_EQ(put("other", Node(), "synced"), kRaced);
  EXPECT_EQ(bench_.listing("tree"), (Workbench::Listing{{"file", "new"}, {"other", "new"}}));
}

TEST_F(SyncReplica, ASaveAfterTheLastScanIsPutBack) {
  for (const char* name : {"replaced", "deleted", "created"}) {
    const std::string path = std::string("tree/") + name;
    const bool exists = name[0] != 'c';
    if (exists) bench_.write(path, "old");
    start();
    hooks_.race = [&] {
      bench_.write("saved", "saved");
      fs::rename(bench_ / "saved", bench_ / path);
    };
    const Node planned = exists ? node(name) : Node();
    EXPECT_EQ(name[0] == 'd' ? outcome({Workbench::rel(name), planned, Node()})
                             : put(name, planned, "synced"),
              kRaced);
  }
  EXPECT_EQ(hooks_.cancelled, 3);
  EXPECT_EQ(
      bench_.listing("tree"),
      (Workbench::Listing{{"created", "saved"}, {"deleted", "saved"}, {"replaced", "saved"}}));
}

// The first exchange raises a signal in this thread, whose handler makes the second save.
TEST_F(SyncReplica, ASaveWhileAnotherIsPutBackIsKept) {
  static std::string second;
  static std::string target;
  second = bench_ / "second";
  target = bench_ / "tree/file";
  for (const char* name : {"first", "second", "tree/file"}) bench_.write(name, name);
  start();

  const UniqueFd events(::inotify_init1(IN_CLOEXEC));
  const f_owner_ex owner{F_OWNER_TID, ::gettid()};
  ::fcntl(events.get(), F_SETFL, O_ASYNC);
  ::fcntl(events.get(), F_SETOWN_EX, &owner);
  std::signal(SIGIO, [](int) {
    ::rename(second.c_str(), target.c_str());
    std::signal(SIGIO, SIG_IGN);
  });
  hooks_.race = [&] {
    fs::rename(bench_ / "first", target);
    ::inotify_add_watch(events.get(), (bench_ / "tree").c_str(), IN_MOVED_TO);
  };
  EXPECT_EQ(put("file", node("file"), "synced"), kRaced);
  EXPECT_EQ(std::ranges::count_if(bench_.listing("tree"),
                                  [](const auto& file) { return file.second == "second"; }),
            1);
}

TEST_F(SyncReplica, AFileThatIsOpenedAfterTheLastScanIsPutBack) {
  for (const bool replaces : {true, false}) {
    bench_.write("tree/file", "old");
    start();
    UniqueFd writer;
    hooks_.race = [&] { writer = UniqueFd(::open((bench_ / "tree/file").c_str(), O_WRONLY)); };
    EXPECT_EQ(replaces ? put("file", node("file"), "synced")
                       : outcome({Workbench::rel("file"), node("file"), Node()}),
              kInUse);
    ASSERT_TRUE(write_all(writer.get(), "later"));
    EXPECT_EQ(bench_.listing("tree"), (Workbench::Listing{{"file", "later"}}));
  }
}

// Otherwise the program's next version would replace the appended lines on the other side too.
TEST_F(SyncReplica, AnAppendThatAProgramMayHaveMissedIsNoSuccess) {
  for (const bool saves : {true, false}) {
    bench_.write("tree/log", "old");
    start();
    UniqueFd writer;
    hooks_.race = [&] {
      bench_.write("saved", "new");
      if (saves) fs::rename(bench_ / "saved", bench_ / "tree/log");
      if (!saves) writer = UniqueFd(::open((bench_ / "tree/log").c_str(), O_RDWR));
    };
    EXPECT_EQ(put("log", node("log"), "old and more"), kRaced);
    EXPECT_EQ(bench_.listing("tree"),
              (Workbench::Listing{{"log", saves ? "new" : "old and more"}}));
  }
}

// The second mirror of a folder must not take the user's displaced file for a leftover.
TEST_F(SyncReplica, NoTempFileIsRemovedDuringASwap) {
  bench_.write("tree/.hermitfs-0123456789abcdef.tmp", "displaced");
  start();
  {
    const SwapLock lock(**PinnedTree::pin(bench_ / "tree"));
    replica_->remove_abandoned();
    EXPECT_EQ(bench_.listing("tree").size(), 1U);
  }
  replica_->remove_abandoned();
  EXPECT_TRUE(bench_.listing("tree").empty());
}

TEST_F(SyncReplica, AChangeRightAfterOurOwnIsSeen) {
  bench_.write("tree/old");
  start();
  hooks_.race = [&] { fs::remove(bench_ / "tree/first"); };
  const Node file{.kind = Kind::kFile, .mode = 0644, .size = 1, .digest = Digest::of("x")};
  ASSERT_TRUE(replica_->apply({{.path = Workbench::rel("first"), .wanted = file, .data = "x"},
                               {.path = Workbench::rel("second"), .wanted = file, .data = "x"}}));
  replica_->take_outcomes();
  EXPECT_EQ(changes(), Paths{"first"});
  EXPECT_FALSE(replica_->index().records().contains(Workbench::rel("first")));
}

TEST_F(SyncReplica, OnlyAbandonedTempFilesAreRemoved) {
  bench_.write("tree/d/.hermitfs-0123456789abcdef.tmp", "left over");
  const auto tree = *PinnedTree::pin(bench_ / "tree");
  const std::unique_ptr<TempFile> live =
      std::move(*TempFile::file_beside(*tree, Workbench::rel("file"), 0644));
  start();
  replica_->remove_abandoned();
  EXPECT_EQ(replica_->index().records().size(), 1U);
  EXPECT_EQ(bench_.listing("tree"), (Workbench::Listing{{live->path().str(), ""}, {"d", "/"}}));
}

TEST(SyncChunks, AnInsertionLeavesTheRestToReuse) {
  const Workbench bench;
  std::mt19937 random(1);
  std::string old(2 << 20, '\0');
  for (char& byte : old) byte = static_cast<char>(random());
  const std::string wanted = old.substr(0, 700'000) + "inserted" + old.substr(700'000);
  const auto chunks_of = [&](const std::string& content) {
    bench.write("file", content);
    const RelPath path = Workbench::rel("file");
    return *chunk_file(*Content::open(**PinnedTree::pin(bench.root()), path),
                       {path, content.size(), average_chunk_size(content.size())});
  };

  std::string built;
  uint64_t sent = 0;
  for (const Span& span : plan_spans(chunks_of(old), chunks_of(wanted), wanted.size())) {
    if (!span.basis_offset) sent += span.length;
    built += span.basis_offset ? old.substr(*span.basis_offset, span.length)
                               : wanted.substr(built.size(), span.length);
  }
  EXPECT_TRUE(built == wanted);
  EXPECT_LT(sent, 100'000U);
}

TEST(SyncDigest, AHoleEqualsItsZerosHoweverTheyAreCut) {
  constexpr uint64_t kStart = (64 << 20) - 1000;
  std::mt19937 random(1);
  std::set<Digest> seen;
  for (int round = 0; round < 4; ++round) {
    Hasher by_holes;
    Hasher by_bytes;
    by_holes.add_zeros(kStart);
    by_bytes.add_zeros(kStart);
    for (int part = 0; part < 12; ++part) {
      const std::string zeros(random() % 300'000, '\0');
      const size_t cut = random() % (zeros.size() + 1);
      by_holes.add_zeros(zeros.size());
      EXPECT_TRUE(seen.insert(by_holes.digest()).second);
      by_holes.add("x");
      by_bytes.add(zeros.substr(0, cut));
      by_bytes.add(zeros.substr(cut) + "x");
      ASSERT_EQ(by_holes.digest(), by_bytes.digest());
    }
  }
}

TEST(SyncChunks, AListThatDoesNotAddUpIsIgnored) {
  const Chunks absurd{{{UINT64_MAX, {}}, {11, {}}}};
  EXPECT_EQ(plan_spans(absurd, absurd, 10), std::vector{Span{.length = 10}});
}

TEST(SyncFormats, ABaselineOfALaterVersionIsRefused) {
  const Workbench bench;
  ASSERT_TRUE(Database::open(bench / "db", {"CREATE TABLE a (b)", "", "", ""}));
  SyncState sync_state;
  EXPECT_EQ(Baseline::open(bench / "db", sync_state).code(), EPROTO);
}

// As the first release wrote them: no journal, and a header of two fields.
TEST(SyncFormats, ABaselineOfFormat1Opens) {
  const Workbench bench;
  const Node file{Kind::kFile, 0, 0644, 1, 7, Digest::of("x")};
  const BaselineEntry entry{.nodes = {file, file}, .supplied = true};
  {
    Database old = std::move(*Database::open(
        bench / "db",
        {"CREATE TABLE header (id INTEGER PRIMARY KEY, record BLOB NOT NULL);"
         "CREATE TABLE agreements (path BLOB PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID"}));
    ASSERT_TRUE(old.run("INSERT INTO header VALUES (1, x'0a03626f781001')"));
    ASSERT_TRUE(old.run("INSERT INTO agreements VALUES (?, ?)", {"file", encode(entry)}));
  }
  SyncState sync_state;
  Result<Baseline> baseline = Baseline::open(bench / "db", sync_state);
  ASSERT_TRUE(baseline);
  EXPECT_EQ(baseline->header(), (Baseline::Header{"box", true}));
  EXPECT_EQ(sync_state.at(Workbench::rel("file")).base, entry);
  sync_state.set_base(Workbench::rel("file"), {});
  EXPECT_TRUE(baseline->save(baseline->header(), sync_state, true) && baseline->has_journal());
}

TEST(SyncFormats, FilesThatFormat1HashedInAnotherWayDoNotSeemEdited) {
  const auto file = [](uint64_t size, int64_t mtime_ns, std::string_view hashed) {
    return Node{Kind::kFile, 0, 0644, size, mtime_ns, Digest::of(hashed)};
  };
  const auto rel = Workbench::rel;
  SyncState sync_state;
  const std::map<std::string, std::pair<Node, Node>> then_and_now{
      {"sparse", {file(1 << 30, 1, "old way"), file(1 << 30, 1, "new way")}},
      {"db", {file(4096, 1, "without the log"), file(8192, 2, "with the log")}},
      {"db-wal", {file(5000, 2, "log"), {.kind = Kind::kSideFile}}},
      {"edited", {file(1 << 30, 1, "old"), file(1 << 30, 2, "new")}},
      {"small", {file(3, 1, "old"), file(3, 1, "new")}}};
  for (const auto& [path, nodes] : then_and_now) {
    sync_state.restore(rel(path), {.nodes = {nodes.first, nodes.first}});
    sync_state.observe(Role::kHost, rel(path), nodes.second);
  }
  renew_digests(sync_state);
  for (const char* path : {"sparse", "db"})
    EXPECT_FALSE(sync_state.at(rel(path)).changed(Role::kHost));
  for (const char* path : {"edited", "small"})
    EXPECT_TRUE(sync_state.at(rel(path)).changed(Role::kHost));
}

TEST(BackgroundSink, KeepsTheOrderAndAppliesNothingAfterAFailure) {
  std::string applied;
  BackgroundSink sink([&](const std::vector<Delta>& deltas) -> Status {
    applied += deltas.front().data;
    return deltas.front().data == "c" ? os_error("store", ENOSPC) : Status();
  });
  Status status;
  for (const char* data : {"a", "b", "c", "d", "e"})
    if (status) status = sink.apply({{.data = data}});
  if (status) status = sink.finish();
  sink.stop();
  EXPECT_EQ(status.code(), ENOSPC);
  EXPECT_EQ(applied, "abc");
}

TEST(BackgroundSink, StopInterruptsAWaitForTheLink) {
  const Future<Done> started;
  Status waited;
  BackgroundSink sink([&](const std::vector<Delta>&) {
    started.set(Status());
    return waited = Future<Done>().take();
  });
  ASSERT_TRUE(sink.apply({}));
  ASSERT_TRUE(started.take());
  sink.stop();
  EXPECT_EQ(waited.code(), EINTR);
}

}  // namespace
}  // namespace hermitfs::sync
