// Which inotify watches the agent keeps, and how it gives them back.

#include <filesystem>

#include "agent/hard_link_watcher.h"
#include "agent/services.h"
#include "fake_clock.h"
#include "remotefs/idle_folders.h"
#include "remotefs/remote_tree.h"
#include "scripted_agent.h"
#include "wire/file_messages.h"
#include "workbench.h"

namespace hermitfs {
namespace {

size_t count_inotify_watches() {
  size_t count = 0;
  for (const auto& info : std::filesystem::directory_iterator("/proc/self/fdinfo")) {
    std::ifstream lines(info.path());
    for (std::string line; std::getline(lines, line);)
      count += line.starts_with("inotify ") ? 1 : 0;
  }
  return count;
}

TEST(HardLinkWatcher, AWatchLapsesWithAWriteUnderAnotherNameOrWithAge) {
  const Workbench bench;
  bench.write("root/written");
  bench.write("root/quiet");
  std::filesystem::create_hard_link(bench / "root/written", bench / "outside");
  FakeClock clock;
  HardLinkWatcher watcher(*PinnedTree::pin(bench / "root"), clock.source());
  const size_t before = count_inotify_watches();
  Attr written;
  Attr quiet;
  ASSERT_TRUE(watcher.watch(Workbench::rel("written"), written));
  ASSERT_TRUE(watcher.watch(Workbench::rel("quiet"), quiet));
  EXPECT_TRUE(watcher.take_lapsed().empty());
  bench.write("outside", "text");
  EXPECT_EQ(watcher.take_lapsed(), std::vector{written.id});
  clock.now += HardLinkWatcher::kLife;
  EXPECT_EQ(watcher.take_lapsed(), std::vector{quiet.id});
  EXPECT_EQ(count_inotify_watches(), before);
}

TEST(IdleFolders, AreTheTopmostWithNothingInUseOrWatchedBelowThem) {
  FakeClock clock;
  const Attr folder{.mode = S_IFDIR};
  InodeTable table(folder, clock.source());
  const auto list = [&](const RelPath& path) { table.mark_listed(*table.resolve(path), true); };
  list({});
  for (const char* text : {"idle", "idle/a", "idle/a/b", "leaf", "used", "used/a", "used/idle",
                           "used/idle/a", "watched", "watched/a"}) {
    const RelPath path = Workbench::rel(text);
    table.set_entry(*table.resolve(path.parent()), path.name(), folder);
    list(path);
  }
  const auto since = clock.now += 1min;
  clock.now += 1min;
  list(Workbench::rel("used/a"));
  EXPECT_EQ(find_idle_folders(table, {Workbench::rel("watched/a")}, since),
            (std::vector{Workbench::rel("idle"), Workbench::rel("used/idle")}));
}

TEST(WatchReturn, TheHostAnswersAReviewWithItsIdleFolders) {
  const Attr folder{.id = {0, 2}, .mode = S_IFDIR | 0755};
  const Future<std::vector<RelPath>> named;
  Link link(
      {.dial = ScriptedAgent::dialer([&](ScriptedAgent& agent, const Frame& request) {
         if (request.method == msg::List::kMethod) {
           agent.emit(msg::Listing{.entries = {{"a", folder}}, .watched = true, .attr = folder});
           agent.emit(
               msg::Listing{Workbench::rel("a"), {{"b", folder}}, false, false, true, folder});
           agent.emit(msg::WatchReview{0});
         } else if (request.method == msg::Unwatch::kMethod) {
           named.set(decode<msg::Unwatch>(request.payload)->folders);
         }
         agent.reply(request.id, Done{});
       })});
  ASSERT_TRUE(link.open());
  const auto tree = RemoteTree::create(link, "");
  EXPECT_EQ(*named.take(), std::vector{Workbench::rel("a")});
  link.close();
}

TEST(WatchReturn, AFolderThatWasGivenBackIsCheckedAndWatchedAgainWhenUsed) {
  const UsualUmask umask;
  const Workbench bench;
  for (int i = 0; i < 20; ++i) bench.write("root/idle/" + std::to_string(i) + "/old");
  Link link({.dial = [&](const std::stop_token&) -> Result<std::unique_ptr<Channel>> {
               return start_agent<make_file_service>(bench.root());
             },
             .mount_key = "key",
             .root = bench / "root"});
  ASSERT_TRUE(link.open());
  const auto tree = RemoteTree::create(link, "");
  const RelPath inner = Workbench::rel("idle/7");
  EXPECT_TRUE(tree->list(inner) && link.call(msg::Barrier{}));
  const size_t before = count_inotify_watches();

  EXPECT_TRUE(link.call(msg::Unwatch{.folders = {Workbench::rel("idle")}}));
  EXPECT_EQ(count_inotify_watches(), before - 20);
  EXPECT_FALSE(tree->watches_entries(inner));
  bench.write("root/idle/7/new");
  EXPECT_TRUE(tree->stat(Workbench::rel("idle/7/new")));
  EXPECT_TRUE(tree->watches_entries(inner));
  link.close();
}

}  // namespace
}  // namespace hermitfs
