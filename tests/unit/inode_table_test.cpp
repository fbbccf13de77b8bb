#include "remotefs/inode_table.h"

#include "fake_clock.h"
#include "workbench.h"

namespace hermitfs {
namespace {

class InodeTableTest : public testing::Test {
 protected:
  static constexpr auto rel = Workbench::rel;
  static Attr folder(uint64_t inode) { return {.id = {0, inode, 1}, .mode = S_IFDIR | 0755}; }
  static Attr file(uint64_t inode, uint32_t links = 1) {
    return {.id = {0, inode, 1}, .mode = S_IFREG | 0644, .links = links};
  }

  void set(const std::string& path, const std::optional<Attr>& attr) {
    table_.set_entry(*table_.resolve(rel(path).parent()), rel(path).name(), attr);
  }
  void add_listed(const std::string& path, uint64_t inode, bool watched = true) {
    set(path, folder(inode));
    table_.mark_listed(*table_.resolve(rel(path)), watched);
  }
  const Attr& at(const std::string& path) { return *table_.confirmed(*table_.resolve(rel(path))); }
  bool is_fresh(const std::string& path) {
    return table_.is_fresh(*table_.listing(rel(path).parent()), *table_.resolve(rel(path)),
                           clock_.now);
  }

  FakeClock clock_;
  InodeTable table_{folder(1), clock_.source()};
};

TEST_F(InodeTableTest, HardLinksShareTheirAttributes) {
  Attr attr = file(2, 2);
  set("a", attr);
  set("b", attr);
  attr.size = 7;
  table_.update(attr);
  EXPECT_EQ(at("a").size, 7U);
  set("a", std::nullopt);
  EXPECT_EQ(at("b").size, 7U);
  set("b", std::nullopt);
  EXPECT_EQ(table_.confirmed(attr.id), nullptr);
}

TEST_F(InodeTableTest, TwoFoldersWithOneIdStayApart) {
  add_listed("a", 2);
  add_listed("a/again", 2);
  set("a/file", file(3));
  EXPECT_FALSE(table_.resolve(rel("a/again/file")));
}

TEST_F(InodeTableTest, AMovedFolderKeepsItsSubtreeAndAReplacedOneDoesNot) {
  add_listed("a", 2);
  add_listed("a/b", 3);
  set("a/b/file", file(4));
  add_listed("target", 5);
  table_.move_folder(rel("a"), rel("target/c"));
  EXPECT_FALSE(table_.resolve(rel("a")));
  EXPECT_TRUE(is_fresh("target/c/b/file"));

  table_.move_folder(rel("target"), rel("target/c/inside"));
  set("target/c", folder(2));
  EXPECT_EQ(at("target/c/b/file").id.inode, 4U);
  set("target/c", folder(6));
  EXPECT_EQ(table_.listing(rel("target/c")), nullptr);
  EXPECT_EQ(table_.confirmed(file(4).id), nullptr);
}

TEST_F(InodeTableTest, ItsWeightComesBackWithWhatItForgets) {
  const size_t empty = table_.weight();
  add_listed("a", 2);
  add_listed("a/b", 3);
  set("a/b/link", Attr{.id = {0, 4, 1}, .mode = S_IFLNK, .target = std::string(1000, 'x')});
  table_.move_folder(rel("a/b"), rel("longer name"));
  EXPECT_GT(table_.weight(), empty + 1000);
  table_.forget_listing({});
  EXPECT_EQ(table_.weight(), empty);
}

TEST_F(InodeTableTest, OnlyWhatIsNotWatchedExpires) {
  add_listed("watched", 2);
  add_listed("unwatched", 3, false);
  set("watched/file", file(4));
  set("watched/linked", file(5, 2));
  set("unwatched/file", file(6));
  clock_.now += 700ms;
  EXPECT_TRUE(is_fresh("unwatched/file") && is_fresh("watched/linked"));
  clock_.now += 200ms;
  EXPECT_FALSE(is_fresh("unwatched/file") || is_fresh("watched/linked"));
  EXPECT_TRUE(is_fresh("watched/file"));
  table_.expire_subtree({}, true);
  EXPECT_FALSE(is_fresh("watched/file"));
}

TEST_F(InodeTableTest, ABarrierExpiresWhatIsNotWatchedAtOnce) {
  add_listed("a", 2, false);
  set("a/file", file(3));
  clock_.now += 1ms;
  table_.expire_all();
  EXPECT_FALSE(is_fresh("a/file"));
}

TEST_F(InodeTableTest, AnIdThatMayBeReusedExpiresItsOlderName) {
  const Attr no_birth_time{.id = {0, 3}, .mode = S_IFREG, .links = 1};
  add_listed("a", 2, false);
  set("a/removed", no_birth_time);
  clock_.now += 1ms;
  set("new", no_birth_time);
  EXPECT_FALSE(is_fresh("a/removed"));
}

TEST_F(InodeTableTest, PendingChangesCoverTheConfirmedAttributesUntilDropped) {
  const Attr attr = file(2);
  set("a", attr);
  table_.pin(attr);
  table_.pending(attr.id).size = 9;
  EXPECT_EQ(table_.view(at("a"), true).size, 9U);
  EXPECT_FALSE(table_.view(at("a"), true).watched);
  EXPECT_EQ(at("a").size, 0U);

  set("a", std::nullopt);
  table_.drop_pending(attr.id);
  EXPECT_EQ(table_.current(attr.id).size, 0U);
  table_.unpin(attr.id);
  EXPECT_EQ(table_.confirmed(attr.id), nullptr);
}

TEST_F(InodeTableTest, AProvisionalIdStaysAndCannotComeFromTheAgent) {
  const FileId id = table_.provisional_id();
  EXPECT_FALSE(table_.sandbox_id(id));
  EXPECT_NE(table_.from_agent({.id = id, .mode = S_IFREG}).id, id);
  table_.add_alias(id, file(2).id);
  EXPECT_EQ(table_.from_agent(file(2)).id, id);
  EXPECT_EQ(table_.sandbox_id(id), file(2).id);
}

}  // namespace
}  // namespace hermitfs
