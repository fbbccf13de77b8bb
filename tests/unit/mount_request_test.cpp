#include "daemon/mount_request.h"

#include <gtest/gtest.h>

namespace hermitfs {
namespace {

TEST(MountOptions, EachKindGoesToItsPlace) {
  MountRequest request;
  ASSERT_TRUE(
      apply_mount_options(request,
                          "ro,,rw,exec,allow_other,port=2222,trust_git,x-any=1,undo_quota=2,"
                          "workspace=/a\\,b\\c,remote_dir=r=s,no_auto_providers"));
  EXPECT_TRUE(*request.settings.read_only && request.executable && request.trust_git);
  EXPECT_EQ(request.fuse_options, std::vector<std::string>{"allow_other"});
  EXPECT_EQ(request.undo_quota, 2U << 20);
  EXPECT_EQ(find_option("port")->read(request.settings)->at(0), "2222");
  EXPECT_EQ(*request.settings.workspace, "/a,b\\c");
  EXPECT_EQ(*request.settings.remote_dir, "r=s");
  EXPECT_EQ(find_option("auto-providers")->read(request.settings)->at(0), "false");
}

TEST(MountOptions, ABadOneIsNamed) {
  for (const std::string option :
       {"nonsense", "workspace", "net=1", "no_mode", "suid", "dev", "uid=0"}) {
    MountRequest request;
    const Status status = apply_mount_options(request, "ro," + option);
    ASSERT_EQ(status.code(), EINVAL) << option;
    EXPECT_NE(status.error().message.find(option.substr(0, option.find('='))), std::string::npos);
  }
}

TEST(MountOptions, WhatMountFuseAddsNeverReachesTheKernel) {
  MountRequest request{.from_mount_helper = true};
  EXPECT_TRUE(apply_mount_options(request, "rw,dev,suid"));
  EXPECT_TRUE(request.fuse_options.empty());
}

}  // namespace
}  // namespace hermitfs
