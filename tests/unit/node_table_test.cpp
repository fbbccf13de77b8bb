#include "fs/node_table.h"

#include "fake_clock.h"
#include "fs/local_changes.h"
#include "workbench.h"

namespace hermitfs {
namespace {

class NodeTableTest : public testing::Test {
 protected:
  static constexpr auto rel = Workbench::rel;
  static Attr attr(uint64_t inode, uint32_t type) {
    return {.id = {0, inode, 1}, .mode = type | 0755, .links = 2, .watched = true};
  }
  NodeId enter(NodeId parent, const std::string& name, uint64_t inode, uint32_t type = S_IFREG) {
    const NodeId node = nodes_.enter({parent, name}, attr(inode, type));
    nodes_.record_attributes(node, attr(inode, type));
    return node;
  }
  bool open(NodeId node, const Stamp& stamp = {}) {
    return nodes_.open(node, std::make_shared<FileHandle>(), stamp);
  }

  NodeTable nodes_;
};

TEST_F(NodeTableTest, OnlyPlainHardLinksShareANode) {
  const NodeId file = enter(kRootNode, "a", 2);
  EXPECT_EQ(enter(kRootNode, "b", 2), file);
  EXPECT_NE(enter(kRootNode, "config", 2), file);
  EXPECT_NE(enter(kRootNode, "c", 3, S_IFLNK), enter(kRootNode, "d", 3, S_IFLNK));
  EXPECT_NE(enter(kRootNode, "e", 4, S_IFDIR), enter(kRootNode, "f", 4, S_IFDIR));
}

TEST_F(NodeTableTest, ANodeLivesUntilItIsForgottenAndClosed) {
  const NodeId file = enter(kRootNode, "a", 2);
  enter(kRootNode, "a", 2);
  open(file);
  nodes_.forget(file, 2);
  nodes_.close(file, nodes_.details(file)->handles.at(0).get());
  EXPECT_EQ(nodes_.details(file).code(), ESTALE);
  EXPECT_GT(enter(kRootNode, "a", 2), file);
}

TEST_F(NodeTableTest, PagesAreKeptOnlyForTheSameStamp) {
  const NodeId file = enter(kRootNode, "a", 2);
  EXPECT_FALSE(open(file));
  EXPECT_TRUE(open(file));
  nodes_.invalidate_pages(file);
  EXPECT_FALSE(open(file));
  Attr grown = attr(2, S_IFREG);
  grown.size = 1;
  nodes_.record_attributes(file, grown);
  EXPECT_FALSE(open(file, grown.stamp()));
  EXPECT_FALSE(open(file, {2}));
}

TEST_F(NodeTableTest, PathsFollowTheKernelsRenames) {
  const NodeId file = enter(enter(kRootNode, "a", 2, S_IFDIR), "file", 3);
  nodes_.exchange({kRootNode, "a"}, {enter(kRootNode, "b", 4, S_IFDIR), "c"});
  EXPECT_EQ(nodes_.details(file)->paths, std::vector{rel("b/c/file")});
}

TEST_F(NodeTableTest, AFolderThatOthersRenameIsFoundAgainOnlyInItsParent) {
  const NodeId folder = enter(kRootNode, "a", 2, S_IFDIR);
  const NodeId inner = enter(folder, "inner", 3, S_IFDIR);
  nodes_.remove({kRootNode, "a"});
  EXPECT_EQ(nodes_.path(inner).code(), kNameless);
  EXPECT_FALSE(nodes_.find_renamed(enter(enter(kRootNode, "b", 4, S_IFDIR), "a", 2, S_IFDIR)));
  EXPECT_EQ(nodes_.find_renamed(enter(kRootNode, "c", 2, S_IFDIR)), folder);
  nodes_.restore_name(folder, {kRootNode, "a"}, "c");
  EXPECT_EQ(*nodes_.path(inner), rel("c/inner"));
}

// The kernel may have the folder under either name, so its depth there would not be known.
TEST_F(NodeTableTest, SuchAFolderLosesItsNameWhenTheKernelMovesEitherOne) {
  const NodeId deeper = enter(kRootNode, "deeper", 2, S_IFDIR);
  for (const char* moved : {"old", "new"}) {
    const NodeId folder = enter(kRootNode, "old", 3, S_IFDIR);
    nodes_.remove({kRootNode, "old"});
    nodes_.restore_name(folder, {kRootNode, "old"}, "new");
    EXPECT_EQ(nodes_.exchange({kRootNode, moved}, {deeper, "x"}), std::vector{folder});
    nodes_.restore_name(folder, {kRootNode, "old"}, "new");
    EXPECT_EQ(nodes_.path(folder).code(), kNameless);
  }
}

class InvalidatorTest : public NodeTableTest, private KernelNotifier {
 protected:
  using Notices = std::vector<std::string>;

  Notices delivered() {
    invalidator_.deliver_due();
    return std::exchange(notices_, {});
  }

  FakeClock clock_;
  int inode_result_ = 0;
  int expire_result_ = 0;
  Invalidator invalidator_{nodes_, *this, clock_.source()};
  const NodeId folder_ = enter(kRootNode, "folder", 2, S_IFDIR);  // node 2
  const NodeId file_ = enter(folder_, "file", 3);                 // node 3

 private:
  int invalidate_inode(NodeId node, bool pages) override {
    notices_.push_back((pages ? "pages " : "attributes ") + std::to_string(node));
    return inode_result_;
  }
  int invalidate_entry(const NodeTable::Name& name) override {
    notices_.push_back("drop " + name.name);
    return 0;
  }
  int expire_entry(const NodeTable::Name& name) override {
    notices_.push_back("expire " + name.name);
    return expire_result_;
  }

  Notices notices_;
};

TEST_F(InvalidatorTest, AFloodGivesOneNoticeAndUnknownPathsNone) {
  for (int i = 0; i < 100; ++i) invalidator_.attributes_changed(rel("folder/file"));
  invalidator_.name_changed(rel("folder/unknown"));
  EXPECT_EQ(delivered(), Notices{"attributes 3"});
  EXPECT_EQ(invalidator_.changes(), 101U);
}

TEST_F(InvalidatorTest, AChangedNameTakesTheAttributesBelowItFirst) {
  invalidator_.name_changed(rel("folder"));
  EXPECT_EQ(nodes_.path(folder_).code(), kNameless);
  EXPECT_EQ(delivered(), (Notices{"attributes 2", "attributes 3", "drop folder"}));
}

TEST_F(InvalidatorTest, PagesGoAtOnceOnlyIfTheFileIsOpen) {
  invalidator_.file_changed(attr(3, S_IFREG).id, true);
  EXPECT_EQ(delivered(), Notices{"attributes 3"});
  open(file_);
  invalidator_.file_changed(attr(3, S_IFREG).id, true);
  EXPECT_EQ(delivered(), (Notices{"attributes 3", "pages 3"}));
}

TEST_F(InvalidatorTest, AnOpenFilesNameIsExpiredOrElseDroppedWhenItsWatchIsLost) {
  open(file_);
  invalidator_.watch_lost(rel("folder"));
  EXPECT_EQ(delivered(), (Notices{"attributes 2", "attributes 3", "expire file", "pages 3"}));
  expire_result_ = -ENOSYS;
  invalidator_.watch_lost(rel("folder"));
  EXPECT_EQ(delivered(), (Notices{"attributes 3", "expire file", "drop file", "pages 3"}));
}

TEST_F(InvalidatorTest, ANodeThatTheKernelLacksYetIsReachedByItsName) {
  inode_result_ = -ENOENT;
  invalidator_.attributes_changed(rel("folder/file"));
  EXPECT_EQ(delivered(), (Notices{"attributes 3", "drop file", "attributes 3"}));
}

TEST_F(InvalidatorTest, ALocalChangeDropsKeptAttributesAtOnceAndOnlyOnce) {
  LocalChanges local(nodes_, invalidator_);
  for (int i = 0; i < 3; ++i) local.attributes_changed(rel("folder/file"));
  EXPECT_EQ(delivered(), Notices{"attributes 3"});
  enter(folder_, "file", 3);
  local.opened(file_);
  local.entry_changed(rel("folder/new"), false);
  EXPECT_EQ(delivered(), (Notices{"attributes 3", "attributes 2"}));
}

TEST_F(InvalidatorTest, ALocalNameGoesOnlyOnceItIsGoneOrHasLostItsWatch) {
  LocalChanges local(nodes_, invalidator_);
  EXPECT_FALSE(local.check_name(rel("folder/file"), [](const FileId&, uint32_t) { return false; }));
  local.doubt({}, false);
  EXPECT_EQ(delivered(), (Notices{"attributes 2", "attributes 3"}));
  local.doubt({}, true);
  EXPECT_EQ(delivered(), Notices{"expire file"});
  EXPECT_TRUE(local.check_name(rel("folder/file"), [](const FileId&, uint32_t) { return true; }));
  EXPECT_EQ(delivered(), Notices{"drop file"});
}

TEST_F(InvalidatorTest, UnwatchedPagesExpireOnTime) {
  invalidator_.expire_pages(file_);
  clock_.now += 150ms;
  invalidator_.expire_pages(file_);
  EXPECT_EQ(delivered(), Notices{});
  clock_.now += 50ms;
  EXPECT_EQ(delivered(), Notices{"pages 3"});
}

}  // namespace
}  // namespace hermitfs
