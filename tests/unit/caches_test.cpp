#include <random>

#include "fake_clock.h"
#include "fs/folder_cache.h"
#include "remotefs/block_cache.h"
#include "remotefs/disk_cache.h"
#include "wire/protocol.h"
#include "workbench.h"

namespace hermitfs {
namespace {

TEST(BlockCache, WhateverItHoldsMatchesTheFile) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  BlockCache cache(3 * kPieceSize);
  const FileId id{0, 1};
  std::string file;
  int compared = 0;
  for (int step = 0; step < 1500; ++step) {
    const size_t offset =
        random() % 6 * kPieceSize + (random() % 2 == 0 ? 0 : random() % kPieceSize);
    if (random() % 8 == 0) {
      cache.truncate(id, offset);
      file.resize(offset);
    } else {
      const std::string data(1 + random() % (2 * kPieceSize), static_cast<char>(1 + step % 255));
      cache.write(id, {}, file.size(), offset, data);
      file.resize(std::max(file.size(), offset));
      file.replace(offset, data.size(), data);
    }
    for (size_t start = 0; start < file.size(); start += kPieceSize) {
      std::string held;
      if (!cache.read(id, start, std::min(kPieceSize, file.size() - start), held)) continue;
      ASSERT_TRUE(held == file.substr(start, kPieceSize)) << "step " << step;
      ++compared;
    }
  }
  EXPECT_GT(compared, 1000);
}

TEST(BlockCache, EvictsTheLeastRecentlyUsedButNothingPinned) {
  BlockCache cache(4000);
  cache.set_pinned({0, 1}, true);
  std::string read;
  for (uint64_t inode = 1; inode <= 9; ++inode) {
    cache.put({0, inode}, {}, 0, std::string(1000, 'x'));
    cache.read({0, 2}, 0, 1, read);
  }
  std::string kept;
  for (uint64_t inode = 1; inode <= 9; ++inode)
    if (cache.has({0, inode}, 0)) kept += std::to_string(inode);
  EXPECT_EQ(kept, "129");
}

TEST(BlockCache, HasAllCountsOnlyTheBlocksWithinTheFile) {
  BlockCache cache;
  const FileId id{0, 1};
  EXPECT_TRUE(cache.has_all(id, 0));
  for (const uint64_t index : {0, 2}) cache.put(id, {}, index, {});
  EXPECT_TRUE(cache.has_all(id, kPieceSize));
  EXPECT_FALSE(cache.has_all(id, 2 * kPieceSize));
  cache.put(id, {}, 1, {});
  EXPECT_TRUE(cache.has_all(id, 2 * kPieceSize + 1));
  EXPECT_FALSE(cache.has_all(id, INT64_MAX));
}

TEST(BlockCache, FillsUpWithZerosAndKeepsItsVersionAcrossOurOwnChange) {
  BlockCache cache;
  const FileId id{0, 1};
  cache.put(id, {{4, 1, 1}, true}, 0, "text");
  std::string read;
  EXPECT_TRUE(cache.read(id, 2, 3, read));
  EXPECT_TRUE(cache.read(id, 0, 1, read));
  EXPECT_EQ(read, std::string("xt\0t", 4));
  cache.restamp(id, {4, 9, 9}, {4, 3, 3});
  cache.restamp(id, {4, 1, 1}, {4, 2, 2});
  EXPECT_EQ(cache.version(id)->stamp, (Stamp{4, 2, 2}));
  EXPECT_FALSE(cache.version(id)->settled);
}

TEST(DiskCache, OutlivesAMountAndKnowsVersionsApart) {
  const Workbench bench;
  const DiskCache::Key kept{{0, 1}, {4, 5, 6}, 0};
  const DiskCache::Key forgotten{{0, 2}, {4, 5, 6}, 0};
  {
    DiskCache cache(bench.root());
    cache.put(kept, "kept");
    cache.put(forgotten, "gone");
    cache.forget(forgotten.id);
  }
  DiskCache cache(bench.root());
  EXPECT_EQ(cache.get(kept), "kept");
  EXPECT_FALSE(cache.has(forgotten));
  EXPECT_FALSE(cache.has({kept.id, {4, 5, 7}, 0}));
}

TEST(DiskCache, FindsABlockWhetherOrNotItIsWrittenYet) {
  const Workbench bench;
  const FileId id{0, 1};
  const Stamp stamp{.size = 2 * kPieceSize + 1};
  DiskCache(bench.root()).put({id, stamp, 0}, "written");
  DiskCache cache(bench.root());
  cache.put({id, stamp, 0}, "written");
  cache.put({id, stamp, 2}, "queued");
  EXPECT_EQ(cache.get({id, stamp, 2}), "queued");
  EXPECT_FALSE(cache.has({id, {}, 2}));
  EXPECT_FALSE(cache.has_all(id, stamp));
  cache.put({id, stamp, 1}, "queued");
  EXPECT_TRUE(cache.has_all(id, stamp));
  cache.forget(id);
  EXPECT_FALSE(cache.has({id, stamp, 1}));
}

TEST(DiskCache, StaysWithinItsCapacity) {
  const Workbench bench;
  for (uint64_t round = 0; round < 20; ++round) {
    DiskCache cache(bench.root(), 4 << 20);
    for (uint64_t block = 0; block < 8; ++block)
      cache.put({{0, round}, {}, block}, std::string(kPieceSize, 'x'));
  }
  EXPECT_LT(std::filesystem::file_size(bench / "content.db"), 6U << 20);
  DiskCache cache(bench.root());
  EXPECT_FALSE(cache.has({{0, 0}, {}, 0}));
  EXPECT_TRUE(cache.has({{0, 19}, {}, 7}));
}

TEST(DiskCache, ADamagedFileIsDropped) {
  const Workbench bench;
  bench.write("content.db", std::string(9000, 'x'));
  EXPECT_FALSE(DiskCache(bench.root()).get({}));
  DiskCache(bench.root()).put({}, "text");
  EXPECT_EQ(DiskCache(bench.root()).get({}), "text");
}

TEST(FolderCache, AListingIsMadeAnewIfThatSparesARequestForEachOfManySubfolders) {
  FakeClock clock;
  FolderCache cache(clock.source());
  const auto is_kept_after = [&](size_t entries, size_t listed_subfolders) {
    FolderCache::Items kept;
    cache.hold(2, kept);
    cache.begin_listing(2);
    cache.keep_listing(2, std::make_shared<std::vector<FolderItem>>(entries));
    cache.release(2);
    for (size_t i = 0; i < listed_subfolders; ++i) cache.count_listed_subfolder(2);
    cache.hold(2, kept);
    cache.release(2);
    return kept != nullptr;
  };
  EXPECT_FALSE(is_kept_after(12, 10));
  EXPECT_TRUE(is_kept_after(12, 1));
  EXPECT_TRUE(is_kept_after(1000, 10));
}

}  // namespace
}  // namespace hermitfs
