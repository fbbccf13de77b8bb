#include "history/seed_recorder.h"

namespace hermitfs::history {
namespace {

// A file counts for its size, and for this much besides.
constexpr uint64_t kSeedFileCost = 2 << 10;
constexpr uint64_t kSeedBudget = 32 << 20;
constexpr uint64_t kLargestSeedFile = 1 << 20;

}  // namespace

void SeedRecorder::add(const sync::Delta& delta) {
  Node node = delta.wanted;
  if (delta.first) {
    is_storing_ = has_bytes(node) && node.size <= kLargestSeedFile && stored_ < kSeedBudget;
    if (is_storing_) {
      stored_ += kSeedFileCost + node.size;
      writer_.begin({.path = delta.path, .from_host = true, .own = true}, node.size);
    }
  }
  if (is_storing_)
    is_storing_ =
        static_cast<bool>(delta.hole > 0 ? writer_.add_hole(delta.hole) : writer_.add(delta.data));
  if (delta.first && delta.last && delta.hole == 0) {
    node.digest = Digest::of(delta.data);
  } else {
    if (delta.first) hasher_ = Hasher();
    hasher_.add_zeros(delta.hole);
    hasher_.add(delta.data);
    if (!delta.last) return;
    node.digest = hasher_.digest();
  }
  if (is_storing_ && !writer_.end(node)) stored_ = kSeedBudget;

  // As the agent's scan will find it.
  node.mode = node.is_symlink() ? 0 : node.mode & sync::kSyncedModeBits;
  if (!node.is_file()) node.mtime_ns = 0;
  if (node.is_folder()) node.digest = {};
  nodes_.emplace_hint(nodes_.end(), delta.path, node);
}

Status SeedRecorder::store() {
  std::ignore = writer_.flush();
  return history_.tables().transact([this]() -> Status {
    TRY(history_.set_knowledge(HistorySettings::Knowledge::kNothing));
    TRY(history_.paths().clear());
    return history_.paths().observe(std::exchange(nodes_, {}), Paths::Origin::kSeed, nullptr);
  });
}

Status SeedRecorder::published(bool in_place) {
  using Knowledge = HistorySettings::Knowledge;
  TRY(history_.set_knowledge(in_place ? Knowledge::kSeed : Knowledge::kAll));
  return history_.tables().flush();
}

Result<sync::Manifest> seed_manifest(History& history) {
  sync::Manifest manifest;
  TRY(history.paths().for_each(
      {}, [&](const RelPath& path, const PathRecord& known) -> Result<bool> {
        if (known.seeded().is_syncable())
          manifest.push_back(sync::ManifestEntry::of(path, known.seeded()));
        return true;
      }));
  std::ranges::sort(manifest, {}, &sync::ManifestEntry::path);
  return manifest;
}

}  // namespace hermitfs::history
