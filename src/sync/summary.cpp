#include "sync/summary.h"

#include <algorithm>

#include "base/codec.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kPathsPerBucket = 64;
constexpr size_t kMostBuckets = 4096;

size_t bucket_of(const RelPath& path, const Summary& summary) {
  return Digest::of(path.str()).low % summary.sums.size();
}

}  // namespace

Summary Summary::sized_for(size_t paths) {
  return {std::vector<uint64_t>(std::min(paths / kPathsPerBucket + 1, kMostBuckets))};
}

void Summary::add(const RelPath& path, const Node& node) {
  if (!node.absent()) sums[bucket_of(path, *this)] += Digest::of(encode(node) + path.str()).low;
}

bool Summary::differs_at(const RelPath& path, const Summary& other) const {
  const size_t bucket = bucket_of(path, *this);
  return sums[bucket] != other.sums[bucket];
}

}  // namespace hermitfs::sync
