#include "remote/rescue.h"

#include "remote/rescue_receiver.h"
#include "seed_fixture.h"

namespace hermitfs {
namespace {

class RescueTest : public SeedFixture {
 protected:
  static Piece file(const std::string& path, const std::string& data = "") {
    return {
        .path = Workbench::rel(path), .mode = S_IFREG | 0644, .size = data.size(), .data = data};
  }
  static Piece with_mode(uint32_t mode, Piece piece) {
    piece.mode = mode;
    return piece;
  }
  static Piece stretch(uint64_t size, uint64_t offset, const std::string& data) {
    Piece piece = file("a", data);
    piece.size = size;
    piece.offset = offset;
    return piece;
  }
  static Piece with_holes(std::vector<ByteRange> holes, Piece piece) {
    piece.holes = std::move(holes);
    return piece;
  }

  RescueReport rescue_or_fail() {
    auto report = rescue(link(), saving_);
    EXPECT_TRUE(report) << report.error().message;
    return report ? *report : RescueReport{};
  }

  Result<RescueReport> receive(const std::vector<Piece>& pieces) {
    RescueReceiver receiver(saving_, ManifestReader(saving_.manifest_path), "/sandbox");
    for (const Piece& piece : pieces) TRY(receiver.add(piece));
    return receiver.finish();
  }

  // By the real tar.
  Listing unpack() {
    const Finished tar = bench_.run(
        {"sh", "-ec", "rm -rf out; mkdir -p out/workspace; tar -xpf saved/work.tar.zst -C out"});
    EXPECT_EQ(tar.status, 0) << tar.err;
    return bench_.listing("out/workspace");
  }

  bool notes_have(const std::string& line) {
    return bench_.listing("out")["hermitfs-rescue.txt"].find('\n' + line + '\n') !=
           std::string::npos;
  }

  void SetUp() override { std::filesystem::create_directory(bench_ / "saved"); }

  RescueOptions saving_{.manifest_path = options_.manifest_path,
                        .archive_path = bench_ / "saved/work.tar.zst",
                        .keep_free = 0};
};

TEST_F(RescueTest, SavesOnlyWhatDiffersFromTheSeed) {
  for (const char* path : {"same", "edited", "chmodded", "gone/a", "gone/b", "src/same", "z"})
    bench_.write(std::string("host/") + path, "seed");
  bench_.write("host/big", noise(3 * kPieceSize));
  bench_.link("host/link", "same");
  seed_or_fail();
  EXPECT_FALSE(rescue_or_fail().saved);
  EXPECT_EQ(bench_.listing("saved"), Listing{});

  const Finished worked = bench_.run({"sh", "-ec", R"(cd box/root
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

TEST_F(RescueTest, ADamagedManifestOnlyMakesItSaveMore) {
  bench_.write("host/a", "seed");
  seed_or_fail();
  const std::string manifest = *read_file(saving_.manifest_path, 1000);
  for (const std::string& damaged : {manifest.substr(0, manifest.size() - 3),
                                     "hermitfs seed manifest 3" + manifest.substr(24)}) {
    bench_.write("manifest", damaged);
    rescue_or_fail();
    EXPECT_EQ(unpack(), (Listing{{"a", "seed"}}));
  }
  EXPECT_TRUE(std::filesystem::exists(saving_.manifest_path)) << "a later format is not damage";
}

TEST_F(RescueTest, EveryChangedOrMissingByteOfAManifestIsNoticed) {
  bench_.write("host/a", "seed");
  seed_or_fail();
  const std::string manifest = *read_file(saving_.manifest_path, 1000);
  EXPECT_FALSE(ManifestReader::is_damaged(saving_.manifest_path));
  for (size_t at = 0; at < manifest.size(); ++at) {
    std::string changed = manifest;
    changed[at] ^= 0x10;
    for (const std::string& damaged : {changed, manifest.substr(0, at)}) {
      bench_.write("manifest", damaged);
      EXPECT_TRUE(ManifestReader::is_damaged(saving_.manifest_path)) << at;
    }
  }
}

TEST_F(RescueTest, AManifestOfTheFirstFormatStillCounts) {
  bench_.write("host/a", "seed");
  seed_or_fail();
  const std::string manifest = *read_file(saving_.manifest_path, 1000);
  bench_.write("manifest",
               "hermitfs seed manifest 1" + manifest.substr(24, manifest.rfind("end ") - 24));
  EXPECT_FALSE(rescue_or_fail().saved);
  EXPECT_EQ(bench_.listing("saved"), Listing{});
}

TEST_F(RescueTest, SaysWhenItIsNotWhole) {
  Piece cut = stretch(4, 2, "");
  cut.problem = EIO;
  const auto report = receive({stretch(4, 0, "ab"), cut, file("b", "kept")});
  ASSERT_TRUE(report && report->incomplete);
  EXPECT_EQ(unpack()["b"], "kept");
  EXPECT_TRUE(notes_have("not read in full: a"));
}

TEST_F(RescueTest, RefusesALyingAgentAndKeepsTheLastArchive) {
  bench_.write("saved/work.tar.zst", "earlier");
  Piece unchanged = file("a");
  unchanged.unchanged = true;
  const std::vector<std::vector<Piece>> lies = {
      {file("")},
      {file("a"), file("a")},
      {file("b"), file("a")},
      {file("a/b")},
      {file("a"), file("a/b")},
      {with_mode(S_IFLNK, file("a", "b")), file("a/b")},
      {with_mode(S_IFCHR, file("a"))},
      {with_holes({{0, 4096}}, stretch(4097, 0, "a"))},
      {with_holes({{4096, 4096}}, stretch(8192, 0, std::string(4096, 'a')))},
      {with_holes({{4096, 4096}}, stretch(8193, 0, std::string(8193, 'a')))},
      {with_holes({{1, 1}}, stretch(3, 0, "a")), stretch(3, 2, "a")},
      {with_mode(S_IFDIR, file("a", "data"))},
      {stretch(1, 0, "ab")},
      {stretch(4, 0, "ab")},
      {stretch(4, 0, "ab"), file("b")},
      {stretch(4, 0, "ab"), stretch(4, 2, "")},
      {stretch(4, 0, "ab"), stretch(4, 3, "d")},
      {stretch(uint64_t{1} << 39, 0, "a")},
      {unchanged},
  };
  for (const auto& pieces : lies) {
    EXPECT_EQ(receive(pieces).code(), EPROTO) << &pieces - lies.data();
    EXPECT_EQ(bench_.listing("saved"), (Listing{{"work.tar.zst", "earlier"}}));
  }
}

TEST_F(RescueTest, StaysWithinItsBounds) {
  EXPECT_EQ(receive({stretch(UINT64_MAX, 0, "a")}).code(), EFBIG);
  const Piece mostly_hole = with_holes({{4096, 1ULL << 62}}, stretch(INT64_MAX, 0, "a"));
  EXPECT_EQ(receive({mostly_hole}).code(), EFBIG);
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
