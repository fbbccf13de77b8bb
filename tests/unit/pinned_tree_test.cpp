#include "tree/pinned_tree.h"

#include <fcntl.h>

#include <atomic>
#include <cstdio>
#include <thread>

#include "workbench.h"

namespace hermitfs {
namespace {

class PinnedTreeTest : public testing::TestWithParam<PinnedTree::Resolver> {
 protected:
  PinnedTreeTest() {
    bench_.write("root/d/file", "inside");
    bench_.write("outside/file", "canary");
    bench_.write("outside/only-outside", "canary");
    std::filesystem::create_directory(bench_ / "outside/sub");
    tree_ = *PinnedTree::pin(bench_ / "root", GetParam());
  }

  // Every kind of call, on names in the folder `d`. Returns the error codes.
  std::vector<int> call_everything() {
    const auto at = [](const char* name) { return Workbench::rel(std::string("d/") + name); };
    std::vector<int> codes;
    if (const auto file = tree_->open(at("file"), {.flags = O_RDWR})) {
      EXPECT_EQ(*(*file)->read(0, 6), "inside");
      EXPECT_TRUE((*file)->write(0, "inside"));
    } else {
      codes.push_back(file.code());
    }
    const auto listed = tree_->list(Workbench::rel("d"));
    for (const Entry& entry : listed ? *listed : std::vector<Entry>())
      EXPECT_NE(entry.name, "only-outside");
    EXPECT_FALSE(tree_->stat(at("only-outside")));
    codes.insert(codes.end(), {
                                  listed.code(),
                                  tree_->open(at("new"), {O_WRONLY | O_CREAT, 0644}).code(),
                                  tree_->make(at("made"), S_IFDIR | 0755).code(),
                                  tree_->symlink(at("link"), "x").code(),
                                  tree_->link(at("file"), at("twin")).code(),
                                  tree_->rename(at("only-outside"), at("moved"), 0).code(),
                                  tree_->change(at("file"), {.mode = 0600, .mtime_ns = 5}).code(),
                                  tree_->change(at("only-outside"), {.size = 0}).code(),
                                  tree_->unlink(at("only-outside")).code(),
                                  tree_->rmdir(at("sub")).code(),
                                  tree_->sync_folder(at("sub")).code(),
                              });
    return codes;
  }

  void expect_outside_untouched() {
    EXPECT_EQ(bench_.listing("outside"),
              (Workbench::Listing{{"file", "canary"}, {"only-outside", "canary"}, {"sub", "/"}}));
    const Attr canary = *(*PinnedTree::pin(bench_ / "outside"))->stat(Workbench::rel("file"));
    EXPECT_NE(canary.mtime_ns, 5);
    EXPECT_EQ(canary.links, 1U);
  }

  Workbench bench_;
  std::shared_ptr<PinnedTree> tree_;
};

TEST_P(PinnedTreeTest, FollowsNoSymlinkInTheMiddleOfAPath) {
  std::filesystem::remove_all(bench_ / "root/d");
  bench_.link("root/d", "../outside");
  for (const int code : call_everything()) EXPECT_EQ(code, ENOTDIR);
  expect_outside_untouched();
}

TEST_P(PinnedTreeTest, FollowsNoSymlinkAtTheEndOfAPath) {
  bench_.link("root/link", bench_ / "outside/file");
  const RelPath link = Workbench::rel("link");
  EXPECT_EQ(tree_->open(link, {O_WRONLY | O_CREAT | O_TRUNC, 0644}).code(), ELOOP);
  EXPECT_EQ(tree_->change(link, {.size = 0}).code(), ELOOP);
  EXPECT_EQ(tree_->change(link, {.mode = 0}).code(), EOPNOTSUPP);
  EXPECT_TRUE(tree_->change(link, {.mtime_ns = 5}));
  EXPECT_TRUE(tree_->link(link, Workbench::rel("twin")));
  EXPECT_EQ(tree_->stat(link)->target, (bench_ / "outside/file").string());
  expect_outside_untouched();
}

TEST_P(PinnedTreeTest, StaysInsideWhileAFolderIsSwappedForASymlink) {
  bench_.link("root/other", "../outside");
  std::jthread swapper([this](const std::stop_token& stop) {
    while (!stop.stop_requested())
      ::renameat2(AT_FDCWD, (bench_ / "root/d").c_str(), AT_FDCWD, (bench_ / "root/other").c_str(),
                  RENAME_EXCHANGE);
  });
  int as_folder = 0;
  int as_link = 0;
  while (as_folder < 2000 || as_link < 2000)
    for (const int code : call_everything()) ++(code == ENOTDIR ? as_link : as_folder);
  swapper = {};
  expect_outside_untouched();
}

TEST_P(PinnedTreeTest, ABurstKeepsToItsFolderAndFollowsNoSymlink) {
  const PinnedTree::Burst burst(*tree_);
  ASSERT_TRUE(tree_->stat(Workbench::rel("d/file")));
  std::filesystem::rename(bench_ / "root/d", bench_ / "root/moved");
  bench_.link("root/d", "../outside");
  EXPECT_TRUE(tree_->open_fd(Workbench::rel("d/new"), O_WRONLY | O_CREAT, 0644));
  EXPECT_TRUE(std::filesystem::exists(bench_ / "root/moved/new"));

  EXPECT_TRUE(tree_->stat(Workbench::rel("d"))->is_symlink());  // which lets go of the folder
  for (const int code : call_everything()) EXPECT_EQ(code, ENOTDIR);
  expect_outside_untouched();
}

TEST_P(PinnedTreeTest, IsStaleOnceTheRootIsSwapped) {
  std::filesystem::rename(bench_ / "root", bench_ / "away");
  bench_.write("root/d/file", "an impostor");
  for (const int code : call_everything()) EXPECT_EQ(code, ESTALE);

  std::filesystem::remove_all(bench_ / "root");
  bench_.link("root", "away");
  for (const int code : call_everything()) EXPECT_EQ(code, ESTALE);
  EXPECT_EQ(bench_.listing("away"), (Workbench::Listing{{"d", "/"}, {"d/file", "inside"}}));
}

TEST_P(PinnedTreeTest, ResolvesTheRootOnce) {
  bench_.link("alias", "root");
  const auto tree = *PinnedTree::pin(bench_ / "alias", GetParam());
  std::filesystem::remove(bench_ / "alias");
  bench_.link("alias", "outside");
  EXPECT_EQ(tree->stat(Workbench::rel("d/file"))->size, 6U);
  EXPECT_EQ(tree->stat(Workbench::rel("only-outside")).code(), ENOENT);
}

TEST_P(PinnedTreeTest, OpensNeitherAFifoNorAnUnexpectedFile) {
  ASSERT_TRUE(tree_->make(Workbench::rel("fifo"), S_IFIFO | 0600));
  EXPECT_EQ(tree_->open(Workbench::rel("fifo"), {}).code(), EINVAL);
  EXPECT_EQ(tree_->make(Workbench::rel("device"), S_IFCHR | 0600).code(), EPERM);
  EXPECT_EQ(tree_->open(Workbench::rel("d/file"), {O_WRONLY | O_TRUNC, 0, FileId{}}).code(),
            ESTALE);
  EXPECT_EQ(tree_->stat(Workbench::rel("d/file"))->size, 6U);
}

INSTANTIATE_TEST_SUITE_P(Resolvers, PinnedTreeTest,
                         testing::Values(PinnedTree::Resolver::kOpenat2,
                                         PinnedTree::Resolver::kWalk));

}  // namespace
}  // namespace hermitfs
