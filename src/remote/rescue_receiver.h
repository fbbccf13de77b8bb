#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "remote/rescue.h"
#include "remote/rescue_archive.h"
#include "remote/seed_manifest.h"
#include "wire/parcel.h"

namespace hermitfs {

// Checks the pieces that an agent sends, and turns them into an archive. Paths must ascend, each
// in a folder that was announced, so no member comes twice or lies beneath a symlink.
class RescueReceiver {
 public:
  // `root_path` is the root in the sandbox.
  RescueReceiver(const RescueOptions& options, ManifestReader seeded, std::string root_path)
      : options_(options), seeded_(std::move(seeded)), root_path_(std::move(root_path)) {}

  Status add(const Piece& piece);
  Result<RescueReport> finish();

 private:
  Status check_first(const Piece& piece);
  Status check_stretch(const Piece& piece);
  Result<bool> pass_seeded_up_to(const RelPath* path);
  Status save(const Piece& first);
  Status note_unreadable(const Piece& piece);
  Status note(std::string_view what, const RelPath& path, std::string_view detail = {});
  Result<RescueArchive*> archive();

  const RescueOptions& options_;
  ManifestReader seeded_;
  const std::string root_path_;
  std::unique_ptr<RescueArchive> archive_;  // made when something first differs

  uint64_t paths_ = 0;
  RelPath last_;
  bool last_is_folder_ = false;
  uint64_t size_ = 0;            // of last_'s data
  uint64_t received_ = 0;        // of that size
  std::deque<ByteRange> holes_;  // that are still ahead in it
  // Seeded paths at and below this one need no note of their own.
  std::optional<RelPath> accounted_for_;
  std::string notes_;
  RescueReport report_;
};

}  // namespace hermitfs
