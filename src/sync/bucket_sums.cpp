#include "sync/bucket_sums.h"

#include <algorithm>

#include "base/codec.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kPathsPerBucket = 64;
constexpr size_t kMaxBuckets = 4096;

size_t bucket_of(const RelPath& path, const BucketSums& sums) {
  return Digest::of(path.str()).low % sums.sums.size();
}

}  // namespace

BucketSums BucketSums::sized_for(size_t paths) {
  return {std::vector<uint64_t>(std::min(paths / kPathsPerBucket + 1, kMaxBuckets))};
}

void BucketSums::add(const RelPath& path, const Node& node) {
  if (!node.absent()) sums[bucket_of(path, *this)] += Digest::of(encode(node) + path.str()).low;
}

bool BucketSums::differs_at(const RelPath& path, const BucketSums& other) const {
  const size_t bucket = bucket_of(path, *this);
  return sums[bucket] != other.sums[bucket];
}

}  // namespace hermitfs::sync
