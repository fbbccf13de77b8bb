#include <gtest/gtest.h>
#include <sys/inotify.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <utility>

#include "fs/event_queue.h"
#include "fs/watch_scan.h"
#include "remotefs/listing_events.h"
#include "tree/workspace_events.h"
#include "workbench.h"

namespace hermitfs {
namespace {

using EventKind = PathEvent::Kind;
using PathEvents = std::vector<PathEvent>;

NodeEvent event_in(NodeId folder, const std::string& name, EventKind kind, uint64_t serial = 1) {
  return {kind, false, NodeTable::Name{folder, name}, std::nullopt, serial};
}

TEST(EventQueueTest, AFloodIsBoundedAndLeavesRoomForOtherFolders) {
  EventQueue queue;
  size_t accepted = 0;
  for (int i = 0; i < 10'000; ++i)
    if (queue.add(event_in(2, std::to_string(i), EventKind::kCreated), true)) ++accepted;
  EXPECT_EQ(accepted, EventQueue::kMaxEvents - EventQueue::kReservedEvents);
  for (NodeId folder = 3; folder < 5000; ++folder)
    if (queue.add(event_in(folder, "a", EventKind::kCreated), false)) ++accepted;
  EXPECT_EQ(accepted, EventQueue::kMaxEvents);
}

TEST(EventQueueTest, WritesMergeOnlyWhileTheyWaitAndTheNameStays) {
  EventQueue queue;
  using enum PathEvent::Kind;
  for (const EventKind kind : {kWritten, kWritten, kRemoved, kCreated, kWritten, kWritten})
    queue.add(event_in(2, "a", kind), true);
  std::vector<EventKind> kinds;
  while (const auto event = queue.take()) {
    kinds.push_back(event->kind);
    if (kinds.size() == 4) queue.add(event_in(2, "a", kWritten), true);
    queue.finish(*event);
  }
  EXPECT_EQ(kinds, (std::vector{kWritten, kRemoved, kCreated, kWritten, kWritten}));
  EXPECT_TRUE(queue.empty());
}

TEST(EventQueueTest, OnlyAScanThatBeganLaterDropsAnEvent) {
  EventQueue queue;
  queue.add(event_in(2, "early", EventKind::kCreated, 1), false);
  queue.add(event_in(2, "late", EventKind::kCreated, 2), false);
  queue.decide(1, [](const NodeEvent&) { return false; });
  EXPECT_FALSE(queue.take());
  queue.decide(2, [](const NodeEvent&) { return true; });
  EXPECT_EQ(queue.take()->name->name, "late");
  EXPECT_FALSE(queue.take());
}

TEST(EventQueueTest, TheMountsOwnChangeSupersedesEarlierEventsOnly) {
  EventQueue queue;
  const NodeEvent removal = event_in(2, "a", EventKind::kRemoved, 1);
  queue.add(removal, true);
  queue.supersede(*removal.name, 1);
  EXPECT_TRUE(queue.is_superseded(removal.name, 1));
  EXPECT_FALSE(queue.is_superseded(removal.name, 2));
}

TEST(WatchScanTest, OnlyTheMountsWatchesCount) {
  WatchMasks masks;
  parse_watches(
      "pos:\t0\nino:\t1057\n"
      "inotify wd:3 ino:9 sdev:35 mask:100 ignored_mask:0 fhandle-bytes:c fhandle-type:81 "
      "f_handle:010000000302000000000000\n"
      "inotify wd:2 ino:9 sdev:fe00035 mask:2 ignored_mask:0 fhandle-bytes:8 fhandle-type:1 "
      "f_handle:0100000003020000\n",
      makedev(0, 0x35), masks);
  EXPECT_EQ(masks, (WatchMasks{{0x100000203, IN_CREATE}}));
}

// The symlink rule relies on a folder's depth, and a replay could otherwise change it.
TEST(FormerNamesTest, AFolderIsRecalledOnlyInItsParentAndNeverAfterItsRemoval) {
  NodeTable nodes;
  const auto folder = [&](const std::string& name, uint64_t inode) {
    return nodes.enter({kRootNode, name}, {.id = {0, inode}, .mode = S_IFDIR});
  };
  const NodeId other = folder("other", 2);
  const NodeId old = folder("a", 3);
  const NodeId fresh = folder("a", 4);
  EXPECT_EQ(nodes.present_and_former({kRootNode, "a"}), (std::vector{fresh, old}));
  EXPECT_FALSE(nodes.recall(old, other));
  EXPECT_TRUE(nodes.recall(old, kRootNode));
  nodes.retire(old, {kRootNode, "a"}, true);
  EXPECT_FALSE(nodes.recall(old, kRootNode));
  EXPECT_EQ(nodes.present_and_former({kRootNode, "a"}), std::vector{fresh});
}

TEST(ListingEventsTest, TwoListingsGiveRenamesEditsAndNothingForTheRest) {
  const auto file = [](uint64_t inode, uint64_t size = 0) {
    return Attr{.id = {0, inode}, .mode = S_IFREG, .size = size};
  };
  const auto rel = Workbench::rel;
  ListingEvents listing({});
  listing.add(rel("gone"), file(1), std::nullopt);
  listing.add(rel("old"), file(2), std::nullopt);
  listing.add(rel("new"), std::nullopt, file(2));
  listing.add(rel("same"), file(3), file(3));
  listing.add(rel("edited"), file(4), file(4, 1));
  EXPECT_EQ(listing.events(), (PathEvents{{EventKind::kRemoved, rel("gone")},
                                          {EventKind::kMovedIn, rel("new"), false, rel("old")},
                                          {EventKind::kWritten, rel("edited")},
                                          {EventKind::kClosed, rel("edited")}}));
}

class WorkspaceEventsTest : public testing::Test, private EventSink {
 protected:
  static constexpr auto rel = Workbench::rel;

  // The source's thread makes virtual calls, which must not meet a constructor or destructor.
  void SetUp() override { source_->report_to(this); }
  void TearDown() override { source_->report_to(nullptr); }

  PathEvents reported() {
    source_->own_change({}, EventSource::OwnCall::kNames);  // which reports all that came before
    const Lock lock(mutex_);
    return std::exchange(events_, {});
  }

  Workbench bench_;
  Mutex mutex_;
  PathEvents events_ GUARDED_BY(mutex_);
  const std::unique_ptr<WorkspaceEvents> source_ = make_workspace_events(
      *PinnedTree::pin(bench_.root()),
      [](const RelPath& path, bool) { return path.name() != "hidden"; }, [] {});

 private:
  void happened(const PathEvents& events) override {
    const Lock lock(mutex_);
    events_.insert(events_.end(), events.begin(), events.end());
  }
  void review_watches() override {}
};

TEST_F(WorkspaceEventsTest, HiddenNamesAndTheMountsOwnChangesAreLeftOut) {
  source_->listen({});
  bench_.write("hidden", "secret");
  {
    const auto own = source_->own_change({rel("own")}, EventSource::OwnCall::kNames);
    bench_.write("own", "1");
    std::filesystem::create_directory(bench_ / "theirs");
  }
  EXPECT_EQ(reported(), (PathEvents{{EventKind::kCreated, rel("theirs"), true}}));
  {
    const auto own = source_->own_change({rel("own")}, EventSource::OwnCall::kClose);
    bench_.write("own", "another program's");
  }
  EXPECT_EQ(reported(), (PathEvents{{EventKind::kWritten, rel("own")}}));
}

TEST_F(WorkspaceEventsTest, ACacheHearsOfEveryChangeAtOnceAndOfTheMountsOwnAtTheirEnd) {
  bench_.write("d/f", "1");
  EXPECT_FALSE(source_->watches(rel("d")));
  source_->listen(rel("d"));
  EXPECT_TRUE(source_->watches(rel("d")));
  {
    const auto own = source_->own_change({rel("own")}, EventSource::OwnCall::kNames);
    bench_.write("own", "1");
    bench_.write("d/f", "2");
    const WorkspaceEvents::Changes changes = source_->take_changes();
    ASSERT_EQ(changes.size(), 1);
    EXPECT_FALSE(changes.at(rel("d/f")).renamed);
  }
  std::filesystem::remove_all(bench_ / "d");
  const WorkspaceEvents::Changes changes = source_->take_changes();
  EXPECT_TRUE(changes.at(rel("own")).renamed);
  EXPECT_TRUE(changes.at(rel("d")).unwatched);
  EXPECT_FALSE(source_->watches(rel("d")));
}

TEST_F(WorkspaceEventsTest, ManyIdleWatchesAreGivenBackAndTheCacheIsTold) {
  for (int i = 0; i < 2100; ++i) std::filesystem::create_directory(bench_ / std::to_string(i));
  for (int i = 0; i < 2100; ++i) source_->listen(rel(std::to_string(i)));
  source_->keep({RelPath(), rel("1")});
  EXPECT_TRUE(source_->watches(rel("2")));
  source_->shed_watches();
  source_->keep({RelPath(), rel("1")});
  EXPECT_TRUE(source_->watches(rel("1")));
  EXPECT_FALSE(source_->watches(rel("2")));
  EXPECT_TRUE(source_->take_changes().at({}).unwatched);
}

TEST_F(WorkspaceEventsTest, AWatchedFolderThatHadNoWatchHereCatchesUpByItsTimes) {
  bench_.write("d/f", "1");
  source_->listen(rel("missing"));  // fails, as it would at the limit of watches
  bench_.write("d/f", "2");
  source_->keep({RelPath(), rel("d")});
  EXPECT_EQ(std::ranges::count(reported(), PathEvent{EventKind::kWritten, rel("d/f")}), 1);
}

}  // namespace
}  // namespace hermitfs
