#pragma once

#include <optional>
#include <string>
#include <vector>

#include "remotesync/rescue.h"
#include "remotesync/rescue_archive.h"
#include "sync/side.h"

namespace hermitfs {

// Checks the deltas of an agent's sync::send_diff(), and turns them into an archive. Paths must
// ascend, so no member comes twice or lies beneath a symlink.
class RescueReceiver final : public sync::Sink {
 public:
  // `root_path` is the root in the sandbox.
  RescueReceiver(const RescueOptions& options, std::string root_path)
      : options_(options), root_path_(std::move(root_path)) {}

  Status apply(std::vector<sync::Delta> deltas) override;
  Result<RescueReport> finish();

 private:
  Status begin(const sync::Delta& first);
  Status save(const sync::Delta& first);
  Status write(const sync::Delta& delta);
  Status note(std::string_view what, const RelPath& path, std::string_view detail = {});
  Result<RescueArchive*> archive();

  const RescueOptions& options_;
  const std::string root_path_;
  std::unique_ptr<RescueArchive> archive_;  // made when something first differs

  uint64_t paths_ = 0;
  RelPath last_;
  std::optional<RelPath> last_leaf_;  // the latest file or symlink
  uint64_t missing_ = 0;              // the bytes of last_ that are yet to come
  std::string notes_;
  RescueReport report_;
};

}  // namespace hermitfs
