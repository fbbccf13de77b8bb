#include "tree/watcher.h"

#include <sstream>

#include "workbench.h"

namespace hermitfs {
namespace {

class WatcherTest : public testing::Test {
 protected:
  WatcherTest() {
    bench_.write("top/root/d/file");
    watcher_.emplace(*PinnedTree::pin(bench_ / "top/root"));
    EXPECT_TRUE(watcher_->watch(Workbench::rel("d")));
  }

  Workbench bench_;
  std::optional<Watcher> watcher_;
};

TEST_F(WatcherTest, TellsWritesFromNewNames) {
  bench_.write("top/root/d/file", "text");
  std::filesystem::create_directory(bench_ / "top/root/d/new");
  auto hints = watcher_->take().paths;
  ASSERT_EQ(hints.size(), 2U);
  const Watcher::Hint file = hints[Workbench::rel("d/file")];
  EXPECT_TRUE(file.written && file.closed && !file.renamed);
  EXPECT_TRUE(hints[Workbench::rel("d/new")].renamed);
  EXPECT_TRUE(watcher_->take().paths.empty());
}

TEST_F(WatcherTest, AFolderIsNeverBeingWritten) {
  std::filesystem::last_write_time(bench_ / "top/root/d", {});
  EXPECT_FALSE(watcher_->take().paths.at(Workbench::rel("d")).written);
}

TEST_F(WatcherTest, NeverReportsAMovedFolderUnderItsOldName) {
  std::filesystem::rename(bench_ / "top/root/d", bench_ / "top/root/e");
  bench_.write("top/root/e/file", "text");
  const auto hints = watcher_->take().paths;
  EXPECT_TRUE(hints.at(Workbench::rel("d")).renamed);
  EXPECT_FALSE(hints.contains(Workbench::rel("d/file")));
}

TEST_F(WatcherTest, FollowsAMovedFolderOnRequest) {
  bench_.write("top/root/d/before");
  std::filesystem::rename(bench_ / "top/root/d", bench_ / "top/root/e");
  bench_.write("top/root/e/after");
  const Watcher::Hints hints = watcher_->take(true);
  EXPECT_EQ(hints.moves, (std::vector<Watcher::Move>{{Workbench::rel("d"), Workbench::rel("e")}}));
  EXPECT_FALSE(hints.paths.at(Workbench::rel("e")).renamed);
  for (const char* path : {"e/before", "e/after"})
    EXPECT_TRUE(hints.paths.contains(Workbench::rel(path))) << path;
}

TEST_F(WatcherTest, NamesOnlyTheFolderWhoseTimesItWatches) {
  std::filesystem::create_directory(bench_ / "top/root/d/sub");
  watcher_->take();
  ASSERT_TRUE(watcher_->watch_times(Workbench::rel("d/sub")));
  bench_.write("top/root/d/sub/file", "text");
  const auto hints = watcher_->take().paths;
  ASSERT_EQ(hints.size(), 1U);
  EXPECT_FALSE(hints.at(Workbench::rel("d/sub")).renamed);

  ASSERT_TRUE(watcher_->watch(Workbench::rel("d/sub")));
  bench_.write("top/root/d/sub/file", "more");
  EXPECT_TRUE(watcher_->take().paths.at(Workbench::rel("d/sub/file")).written);
}

TEST_F(WatcherTest, HearsOfALinkMadeElsewhere) {
  watcher_->watch_links(Workbench::rel("d/file"));
  std::filesystem::create_hard_link(bench_ / "top/root/d/file", bench_ / "twin");
  EXPECT_TRUE(watcher_->take().paths.contains(Workbench::rel("d/file")));
}

TEST_F(WatcherTest, IsLostWhenAnAncestorMoves) {
  std::filesystem::rename(bench_ / "top", bench_ / "away");
  EXPECT_TRUE(watcher_->take().lost);
}

// Only a watch on "/" tells of the removal of a root such as /workspace.
TEST(WatcherOfATopFolder, WatchesItsParentToo) {
  Watcher watcher(*PinnedTree::pin("/usr"));
  watcher.watch({});
  std::ostringstream watch;
  watch << " ino:" << std::hex << (*PinnedTree::pin("/"))->root_id().inode << ' ';
  const std::string watches = *read_file("/proc/self/fdinfo/" + std::to_string(watcher.fd()), 4096);
  EXPECT_NE(watches.find(watch.str()), std::string::npos) << watches;
}

TEST_F(WatcherTest, IsLostAfterAnOverflowAndThenWorksAgain) {
  const int limit = std::stoi(*read_file("/proc/sys/fs/inotify/max_queued_events", 100));
  for (int i = 0; i < limit / 2 + 1; ++i) bench_.write("top/root/d/file", "x");
  EXPECT_TRUE(watcher_->take().lost);
  ASSERT_TRUE(watcher_->watch(Workbench::rel("d")));
  bench_.write("top/root/d/file");
  EXPECT_EQ(watcher_->take().paths.size(), 1U);
}

}  // namespace
}  // namespace hermitfs
