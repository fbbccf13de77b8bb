#include "agent/stage.h"
#include "seed_fixture.h"

namespace hermitfs {
namespace {

class SeedTest : public SeedFixture {
 protected:
  Attr attr(const std::string& path) {
    return *(*PinnedTree::pin(bench_.root()))->stat(Workbench::rel(path));
  }
  void add_agent_workspace(const std::string& folder) {
    bench_.write("persona/SOUL.md", "soul");
    options_.agent_workspace = bench_ / "persona";
    options_.agent_folder = bench_ / folder;
  }
};

TEST_F(SeedTest, CopiesExactly) {
  for (const size_t size : {size_t{0}, kPieceSize - 1, kPieceSize, 5 * kPieceSize + 1})
    bench_.write("host/sizes/" + std::to_string(size), noise(size));
  for (const std::string name : {"new\nline", "\xff", "a", "a.b/c", "a b/c", "locked/in/x"})
    bench_.write("host/" + name, name);
  bench_.write("host/" + std::string(255, 'n'));
  bench_.link("host/bin/x", "../a");
  bench_.link("host/python", "/usr/bin/python3");
  std::filesystem::create_directory(bench_ / "host/empty");
  ASSERT_EQ(bench_.run({"sh", "-ec", "cd host; chmod 555 locked/in locked; chmod 444 a"}).status,
            0);
  SeedProgress last;
  options_.progress = [&](const SeedProgress& progress) { last = progress; };

  const SeedReport report = seed_or_fail();
  EXPECT_TRUE(report.seeded);
  EXPECT_EQ(report.files, 11);
  EXPECT_EQ(last.bytes, report.bytes);
  EXPECT_EQ(last.total_files, 11);
  EXPECT_EQ(bench_.listing("box/root"), bench_.listing("host"));
  for (const auto& [path, content] : bench_.listing("host")) {
    EXPECT_EQ(attr("box/root/" + path).mode, attr("host/" + path).mode) << path;
    EXPECT_EQ(attr("box/root/" + path).mtime_ns, attr("host/" + path).mtime_ns) << path;
  }
  EXPECT_EQ(link().welcome().root->attr.id, attr("box/root").id);
}

TEST_F(SeedTest, SaysWhatStayedHome) {
  for (const char* path : {".env", ".git/config", "build/a", "build/b", "hooks/x"})
    bench_.write(std::string("host/") + path);
  bench_.write("host/.hermitignore", "build");
  ::mkfifo((bench_ / "host/pipe").c_str(), 0600);
  bench_.link("host/inside", bench_ / "host/hooks/x");
  std::vector<std::string> left;
  for (const LeftOut& each : seed_or_fail().left_out) left.push_back(each.path.str() + each.allow);
  EXPECT_EQ(left, (std::vector<std::string>{".env!/.env", ".git", "build!/build", "pipe"}));
  EXPECT_EQ(
      bench_.listing("box/root"),
      (Listing{
          {".hermitignore", "build"}, {"hooks", "/"}, {"hooks/x", ""}, {"inside", "-> hooks/x"}}));
}

TEST_F(SeedTest, CostsFewRequestsAndRoundTrips) {
  for (int i = 0; i < 2000; ++i) bench_.write("host/" + std::to_string(i), "text");
  const LinkStatus before = link().status();
  seed_or_fail();
  EXPECT_LE(link().status().requests - before.requests, 12);
  EXPECT_LE(link().status().round_trips - before.round_trips, 3);
}

TEST_F(SeedTest, NeverReseeds) {
  bench_.write("host/a");
  bench_.write("box/root/work", "theirs");
  EXPECT_FALSE(seed_or_fail().seeded);
  EXPECT_EQ(bench_.listing("box"), (Listing{{"root", "/"}, {"root/work", "theirs"}}));
  EXPECT_EQ(history_->settings()->knowledge, history::HistorySettings::Knowledge::kNothing);
}

TEST_F(SeedTest, FillsAnEmptyRoot) {
  bench_.write("host/a");
  std::filesystem::create_directories(bench_ / "box/root");
  ::chmod((bench_ / "box/root").c_str(), 0750);
  EXPECT_TRUE(seed_or_fail().seeded);
  EXPECT_EQ(bench_.listing("box/root"), (Listing{{"a", ""}}));
  EXPECT_EQ(attr("box/root").mode & ALLPERMS, 0750);
}

TEST_F(SeedTest, YieldsToASeedThatWasPublishedFirst) {
  bench_.write("host/big", noise(16 << 20));
  options_.progress = [&](const SeedProgress&) { bench_.write("box/root/winner"); };
  EXPECT_FALSE(seed_or_fail().seeded);
  EXPECT_EQ(bench_.listing("box"), (Listing{{"root", "/"}, {"root/winner", ""}}));
}

TEST_F(SeedTest, AFileThatShrinksFailsItAndLeavesNothing) {
  bench_.write("host/big", noise(16 << 20));
  options_.progress = [&](const SeedProgress&) { bench_.write("host/big"); };
  const auto report = seed(link(), options_);
  ASSERT_FALSE(report);
  EXPECT_NE(report.error().message.find("big: it changed"), std::string::npos);
  EXPECT_EQ(bench_.listing("box"), Listing{});
  EXPECT_EQ(history_->settings()->knowledge, history::HistorySettings::Knowledge::kNothing);
}

TEST_F(SeedTest, ReclaimsOnlyStagesThatNobodyHolds) {
  bench_.write("box/.hermitfs-seed-killed/locked/x");
  ::chmod((bench_ / "box/.hermitfs-seed-killed/locked").c_str(), 0500);
  bench_.write("box/.hermitfs-seed-notes.txt");
  const auto living = std::move(*Stage::make(bench_ / "box"));
  seed_or_fail();
  EXPECT_FALSE(std::filesystem::exists(bench_ / "box/.hermitfs-seed-killed"));
  EXPECT_TRUE(std::filesystem::exists(bench_ / "box/.hermitfs-seed-notes.txt"));
  EXPECT_TRUE(living->tree()->check_root());
}

TEST_F(SeedTest, InPlaceMergesWithWhatTheImageBrought) {
  options_.placement = SeedOptions::Placement::kInPlace;
  for (const char* path : {"both/file", "both/host", "was_file/x", "was_folder", "was_link/x"})
    bench_.write(std::string("host/") + path, "host");
  for (const char* path : {".venv/x", "both/file", "both/image", "was_file", "was_folder/x",
                           ".hermitfs-seed-killed/x"})
    bench_.write(std::string("box/root/") + path, "image");
  bench_.link("box/root/was_link", ".venv");
  const FileId root = attr("box/root").id;
  Listing expected = bench_.listing("host");
  expected.insert({{".venv", "/"}, {".venv/x", "image"}, {"both/image", "image"}});
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(seed_or_fail().seeded);
    EXPECT_EQ(bench_.listing("box/root"), expected);
  }
  EXPECT_EQ(attr("box/root").id, root);
}

TEST_F(SeedTest, PublishesTheAgentWorkspaceInTheSameRename) {
  add_agent_workspace("box/agent");
  bench_.write("host/big", noise(16 << 20));
  std::optional<bool> visible_early;
  options_.progress = [&](const SeedProgress&) {
    if (!visible_early) visible_early = std::filesystem::exists(bench_ / "box");
  };
  seed_or_fail();
  EXPECT_EQ(visible_early, false);
  EXPECT_EQ(bench_.listing("box/agent"), (Listing{{"SOUL.md", "soul"}}));
  EXPECT_EQ(attr("box/agent/SOUL.md").mode & 0222, 0);
  EXPECT_EQ(attr("box/root/big").size, 16 << 20);
}

TEST_F(SeedTest, SendsTheAgentWorkspaceToAFolderOfItsOwn) {
  add_agent_workspace("box/root/agent");
  EXPECT_EQ(seed(link(), options_).code(), EINVAL);
  add_agent_workspace("elsewhere/agent");
  seed_or_fail();
  EXPECT_EQ(bench_.listing("elsewhere"), (Listing{{"agent", "/"}, {"agent/SOUL.md", "soul"}}));
  EXPECT_EQ(bench_.listing("box"), (Listing{{"root", "/"}}));
}

}  // namespace
}  // namespace hermitfs
