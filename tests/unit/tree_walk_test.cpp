#include "tree/tree_walk.h"

#include <fcntl.h>

#include "workbench.h"

namespace hermitfs {
namespace {

TEST(TreeWalkTest, GoesInPathOrderAndPassesOverWhatHasVanished) {
  const Workbench bench;
  for (const char* path : {"a/x", "a.b", "a b", "closed/x", "gone", "z"}) bench.write(path);
  const auto tree = *PinnedTree::pin(bench.root());
  TreeWalk walk(*tree);
  ASSERT_TRUE(walk.enter({}));
  std::filesystem::remove(bench / "gone");
  std::vector<std::string> seen;
  while (const std::optional<TreeWalk::Item> item = *walk.next()) {
    seen.push_back(std::to_string(item->level) + item->path.str());
    if (item->path.str() == "a") {
      ASSERT_TRUE(walk.enter(item->path));
    }
  }
  EXPECT_EQ(seen, (std::vector<std::string>{"0a", "1a/x", "0a b", "0a.b", "0closed", "0z"}));
}

TEST(TreeWalkTest, RemovesATreeDeeperThanAnyPathAndFollowsNoLink) {
  const Workbench bench;
  bench.write("kept/file", "kept");
  bench.write("doomed/closed/file");
  bench.link("doomed/link", "../kept");
  bench.link("link", "kept");
  ::chmod((bench / "doomed/closed").c_str(), 0);
  UniqueFd folder(::open((bench / "doomed").c_str(), O_PATH));
  const std::string name(RelPath::kMaxName, 'n');
  for (int depth = 0; depth < 50; ++depth) {
    ASSERT_EQ(::mkdirat(folder.get(), name.c_str(), 0700), 0);
    folder = UniqueFd(::openat(folder.get(), name.c_str(), O_PATH));
  }
  for (const char* path : {"doomed", "link", "missing"}) EXPECT_TRUE(remove_tree(bench / path));
  EXPECT_EQ(bench.listing(""), (Workbench::Listing{{"kept", "/"}, {"kept/file", "kept"}}));
}

}  // namespace
}  // namespace hermitfs
