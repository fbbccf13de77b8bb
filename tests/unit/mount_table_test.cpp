#include "base/mount_table.h"

#include <gtest/gtest.h>

namespace hermitfs {
namespace {

// None of these folders exists, so any look at one would fail the test.
const MountTable kSampleTable = MountTable::parse(
    "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "21 20 0:40 / /no\\040such\\134 rw shared:1 - fuse.hermitfs a:b rw,user_id=7,group_id=7\n"
    "22 20 0:40 /sub /no-such-bind rw - fuse.hermitfs a:b rw,user_id=7,group_id=7\n"
    "23 20 0:41 / /no-such-stack rw - fuse.hermitfs a:b rw,user_id=7\n"
    "24 23 0:42 / /no-such-stack rw - tmpfs  rw\n"
    "torn line");

TEST(MountTable, ReadsTheKernelsEscapesAndTheTopmostMount) {
  const MountEntry* mount = kSampleTable.at("/no such\\");
  ASSERT_NE(mount, nullptr);
  EXPECT_EQ(mount->device, "0:40");
  EXPECT_EQ(mount->owner, 7U);
  EXPECT_EQ(kSampleTable.at("/no-such-stack")->type, "tmpfs");
  EXPECT_EQ(kSampleTable.at("/no"), nullptr);
  EXPECT_TRUE(kSampleTable.is_in_hermitfs("/no-such-bind/x"));
  EXPECT_FALSE(kSampleTable.is_in_hermitfs("/no-such-binder"));
}

TEST(MountTable, LocatesWithoutLookingIntoAMount) {
  const std::pair<std::string, std::string> cases[] = {
      {"/no such\\", ""},
      {"//no such\\/./a//b/", "a/b"},
      {"/proc/../no such\\/a/../c", "c"},
      {"/no-such-bind", "sub"},
      {"/no such\\/../no-such-bind/x", "sub/x"},
  };
  for (const auto& [path, inside] : cases) {
    const Result<Location> location = kSampleTable.locate(path);
    ASSERT_TRUE(location && location->mount) << path;
    EXPECT_EQ(location->inside.str(), inside);
  }
  EXPECT_FALSE(kSampleTable.locate("/no such\\/..")->mount);
  EXPECT_EQ(kSampleTable.locate("/no-such-stack").code(), ENOENT);
  EXPECT_FALSE(kSampleTable.locate(""));
}

}  // namespace
}  // namespace hermitfs
