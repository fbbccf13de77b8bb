#include "base/mount_table.h"

#include <gtest/gtest.h>

#include "workbench.h"

namespace hermitfs {
namespace {

// None of these folders exists, so any look at one would fail the test.
MountTable sample_table() {
  const Workbench bench;
  bench.write(
      "mountinfo",
      "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
      "21 20 0:40 / /no\\040such\\134 rw shared:1 - fuse.hermitfs a:b rw,user_id=7,group_id=7\n"
      "22 20 0:40 /sub /no-such-bind rw - fuse.hermitfs a:b rw,user_id=7,group_id=7\n"
      "23 20 0:41 / /no-such-stack rw - fuse.hermitfs a:b rw,user_id=7\n"
      "24 23 0:42 / /no-such-stack rw - tmpfs  rw\n"
      "25 20 0:4100 / /no\\012\xff\\040(deleted) rw - fuse.hermitfs a=\"b rw,user_id=0\n"
      "torn line");
  return *MountTable::read((bench / "mountinfo").c_str());
}

TEST(MountTable, ReadsTheKernelsEscapesAndTheTopmostMount) {
  const MountTable table = sample_table();
  const MountEntry* mount = table.at("/no such\\");
  ASSERT_NE(mount, nullptr);
  EXPECT_EQ(mount->device, "0:40");
  EXPECT_EQ(mount->owner, 7U);
  EXPECT_EQ(table.at("/no-such-stack")->type, "tmpfs");
  EXPECT_EQ(table.at("/no"), nullptr);
  EXPECT_TRUE(table.is_in_hermitfs("/no-such-bind/x"));
  EXPECT_FALSE(table.is_in_hermitfs("/no-such-binder"));

  const MountEntry* odd = table.at("/no\n\xff (deleted)");
  ASSERT_NE(odd, nullptr);
  EXPECT_EQ(odd->device, "0:4100");
  EXPECT_EQ(odd->owner, 0U);
  EXPECT_EQ(MountTable::read("/no-such-mountinfo").code(), ENOENT);
}

TEST(MountTable, LocatesWithoutLookingIntoAMount) {
  const MountTable table = sample_table();
  const std::pair<std::string, std::string> cases[] = {
      {"/no such\\", ""},
      {"//no such\\/./a//b/", "a/b"},
      {"/proc/../no such\\/a/../c", "c"},
      {"/no-such-bind", "sub"},
      {"/no such\\/../no-such-bind/x", "sub/x"},
  };
  for (const auto& [path, inside] : cases) {
    const Result<Location> location = table.locate(path);
    ASSERT_TRUE(location && location->mount) << path;
    EXPECT_EQ(location->inside.str(), inside);
  }
  EXPECT_FALSE(table.locate("/no such\\/..")->mount);
  EXPECT_EQ(table.locate("/no-such-stack").code(), ENOENT);
  EXPECT_FALSE(table.locate(""));
}

}  // namespace
}  // namespace hermitfs
