#include "remotesync/rescue.h"

#include "history/seed_recorder.h"
#include "remotesync/rescue_receiver.h"
#include "seed_fixture.h"

namespace hermitfs {
namespace {

class RescueTest : public SeedFixture {
 protected:
  using Delta = sync::Delta;
  using Kind = sync::Kind;

  static Delta file(const std::string& path, const std::string& data = "") {
    return {.path = Workbench::rel(path),
            .wanted = {.kind = Kind::kFile, .mode = 0644, .size = data.size()},
            .data = data};
  }
  static Delta as(Kind kind, Delta delta) {
    delta.wanted.kind = kind;
    return delta;
  }
  static Delta start(uint64_t size, const std::string& data, std::vector<ByteRange> holes = {}) {
    Delta delta = file("a", data);
    delta.wanted.size = size;
    delta.holes = std::move(holes);
    return delta;
  }
  static Delta more(const std::string& data, uint64_t hole = 0) {
    Delta delta = file("a", data);
    delta.first = false;
    delta.hole = hole;
    return delta;
  }

  RescueReport rescue_or_fail() {
    auto report = rescue(link(), *history::seed_manifest(*history_), saving_);
    EXPECT_TRUE(report) << report.error().message;
    return report ? *report : RescueReport{};
  }

  Result<RescueReport> receive(const std::vector<Delta>& deltas) {
    RescueReceiver receiver(saving_, "/sandbox");
    TRY(receiver.apply(deltas));
    return receiver.finish();
  }

  // By the real tar.
  Listing unpack() {
    const ProgramResult tar = bench_.run(
        {"sh", "-ec", "rm -rf out; mkdir -p out/workspace; tar -xpf saved/work.tar.zst -C out"});
    EXPECT_EQ(tar.status, 0) << tar.err;
    return bench_.listing("out/workspace");
  }

  bool notes_have(const std::string& line) {
    return bench_.listing("out")["hermitfs-rescue.txt"].find('\n' + line + '\n') !=
           std::string::npos;
  }

  void SetUp() override { std::filesystem::create_directory(bench_ / "saved"); }

  RescueOptions saving_{.archive_path = bench_ / "saved/work.tar.zst", .keep_free = 0};
};

TEST_F(RescueTest, SavesIgnoredWorkButNoDependencies) {
  bench_.write("host/.gitignore", "results");
  seed_or_fail();
  for (const std::string path : {"results", ".env", "node_modules/a", "target/CACHEDIR.TAG",
                                 "env/pyvenv.cfg", "env/lib/a", "env/main.py"})
    bench_.write("box/root/" + path);
  rescue_or_fail();
  EXPECT_EQ(unpack(), (Listing{{".env", ""},
                               {"env", "/"},
                               {"env/main.py", ""},
                               {"env/pyvenv.cfg", ""},
                               {"results", ""}}));
}

TEST_F(RescueTest, SavesOnlyWhatDiffersFromTheSeed) {
  for (const char* path : {"same", "edited", "chmodded", "gone/a", "gone/b", "src/same", "z"})
    bench_.write(std::string("host/") + path, "seed");
  bench_.write("host/big", noise(3 * kPieceSize));
  bench_.link("host/link", "same");
  seed_or_fail();
  EXPECT_FALSE(rescue_or_fail().saved);
  EXPECT_EQ(bench_.listing("saved"), Listing{});

  const ProgramResult worked = bench_.run({"sh", "-ec", R"(cd box/root
    printf work > edited; touch -r same edited; chmod 4755 chmodded; rm -r gone z; mkfifo pipe
    ln -s /etc/passwd out; ln -s "$PWD/same" src/in)"});
  ASSERT_EQ(worked.status, 0) << worked.err;
  const std::string odd = "\xff\n" + std::string(200, 'n');
  bench_.write("box/root/src/" + odd, noise(3 * kPieceSize));

  const RescueReport report = rescue_or_fail();
  EXPECT_EQ(report.deleted, 2);
  EXPECT_EQ(report.bytes, std::filesystem::file_size(saving_.archive_path));
  EXPECT_EQ(unpack(), (Listing{{"chmodded", "seed"},
                               {"edited", "work"},
                               {"src", "/"},
                               {"src/in", "-> ../same"},
                               {"src/" + odd, noise(3 * kPieceSize)}}));
  EXPECT_TRUE(notes_have("deleted: gone") && notes_have("deleted: z"));
  EXPECT_TRUE(notes_have("link out of the workspace: out -> /etc/passwd"));
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(bench_ / "out/workspace/chmodded").permissions(), perms{0755});
  EXPECT_EQ(std::filesystem::status(saving_.archive_path).permissions(), perms{0600});
}

TEST_F(RescueTest, WithoutASeedSavesEverythingCommitsIncluded) {
  EXPECT_FALSE(rescue_or_fail().saved);
  bench_.write("box/root/.env", "made there");
  ASSERT_EQ(bench_
                .run({"sh", "-ec", R"(cd box/root; git init -q
    git -c user.name=a -c user.email=a@b commit -q --allow-empty -m rescued)"})
                .status,
            0);
  EXPECT_TRUE(rescue_or_fail().saved);
  EXPECT_EQ(unpack(), bench_.listing("box/root"));
  EXPECT_EQ(bench_.run({"git", "-C", "out/workspace", "log", "--format=%s"}).out, "rescued\n");
}

TEST_F(RescueTest, AFolderThatBecameALinkIsSavedAsOne) {
  bench_.write("host/a/inner", "seed");
  bench_.write("host/b", "seed");
  seed_or_fail();
  ASSERT_EQ(bench_.run({"sh", "-ec", "cd box/root; rm -r a; ln -s b a"}).status, 0);
  rescue_or_fail();
  EXPECT_EQ(unpack(), (Listing{{"a", "-> b"}}));
  EXPECT_TRUE(notes_have("deleted: a/inner"));
}

TEST_F(RescueTest, SaysWhenItIsNotWhole) {
  const auto report =
      receive({start(4, "ab"), as(Kind::kUnreadable, file("a")), file("b", "kept")});
  ASSERT_TRUE(report && report->incomplete);
  EXPECT_EQ(unpack()["b"], "kept");
  EXPECT_TRUE(notes_have("not read in full: a"));
}

TEST_F(RescueTest, RefusesALyingAgentAndKeepsTheLastArchive) {
  bench_.write("saved/work.tar.zst", "earlier");
  const std::vector<std::vector<Delta>> lies = {
      {file("")},
      {file("a"), file("a")},
      {file("b"), file("a")},
      {file("a"), file("a/b")},
      {as(Kind::kSymlink, file("a", "b")), file("a/b")},
      {as(Kind::kSymlink, file("a", "b")), as(Kind::kAbsent, file("a/a")), file("a/b")},
      {as(Kind::kSymlink, file("a", std::string("b\0c", 3)))},
      {as(Kind::kSpecial, file("a"))},
      {as(Kind::kFolder, file("a")), more("data")},
      {more("data")},
      {start(1, "ab")},
      {start(4, "ab")},
      {start(4, "ab"), file("b")},
      {start(4, "ab"), more("")},
      {start(4, "ab"), more("cde")},
      {start(4, "ab"), more("c", UINT64_MAX)},
      {start(uint64_t{1} << 39, "a")},
  };
  for (const auto& deltas : lies) {
    EXPECT_EQ(receive(deltas).code(), EPROTO) << &deltas - lies.data();
    EXPECT_EQ(bench_.listing("saved"), (Listing{{"work.tar.zst", "earlier"}}));
  }
}

TEST_F(RescueTest, HolesThatTarCannotStoreShrinkOrGo) {
  const uint64_t size = 100'000;
  const std::vector<ByteRange> holes{{0, 20'001}, {5, 9}, {30'000, UINT64_MAX}, {60'000, 40'000}};
  ASSERT_TRUE(receive({start(size, "", holes), more("", 50'000), more("x"), more("", 49'999)}));
  EXPECT_EQ(unpack()["a"], std::string(50'000, '\0') + 'x' + std::string(49'999, '\0'));
}

TEST_F(RescueTest, StaysWithinItsBounds) {
  EXPECT_EQ(receive({start(UINT64_MAX, "a")}).code(), EFBIG);
  EXPECT_EQ(receive({start(INT64_MAX, "a", {{4096, 1ULL << 62}})}).code(), EFBIG);
  saving_.max_entries = 1;
  EXPECT_EQ(receive({file("a"), file("b")}).code(), EFBIG);
  saving_.max_archive = 1000;
  EXPECT_EQ(receive({file("a", noise(5000))}).code(), EFBIG);
  saving_.keep_free = uint64_t{1} << 62;
  EXPECT_EQ(receive({file("a")}).code(), ENOSPC);
  EXPECT_EQ(bench_.listing("saved"), Listing{});
}

TEST_F(RescueTest, RemovesWhatAKilledRescueLeft) {
  bench_.write("saved/.hermitfs-partial-killed", "half");
  ASSERT_TRUE(receive({file("a")}));
  EXPECT_EQ(bench_.listing("saved").size(), 1);
}

}  // namespace
}  // namespace hermitfs
