#pragma once

// Versions' bytes on their way out of the history, and into it from the sandbox.

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "history/history.h"
#include "sync/transfer.h"

namespace hermitfs::history {

// Reads versions from the store, or from the workspace where that has them and the store does not.
// As a Source it can feed any transfer.
class Versions final : public sync::Source {
 public:
  // `workspace` may be null.
  Versions(Store& store, std::shared_ptr<PinnedTree> workspace)
      : store_(store), workspace_(std::move(workspace)) {}

  // ENOENT if the version was not kept.
  Result<std::string> read_whole(const RelPath& path, const Node& node);

  // Lets a transfer read that version of `path` under `name`. ENOENT if it was not kept.
  Status offer(const RelPath& name, const RelPath& path, const Node& node);
  void offer(const RelPath& name, std::string bytes) {
    offers_[name] = {.bytes = std::move(bytes)};
  }

  Future<sync::ExtentData> read(std::vector<sync::Extent> extents) override;
  Future<sync::Chunks> chunks(const sync::ChunkQuery& query) override;

 private:
  // One of the three.
  struct Offer {
    ContentId content = 0;
    RelPath file;
    std::string bytes;
  };

  Result<Offer> find(const RelPath& path, const Node& node);
  Result<std::string> read_part(const Offer& offer, uint64_t offset, uint64_t length);

  Store& store_;
  const std::shared_ptr<PinnedTree> workspace_;
  std::map<RelPath, Offer> offers_;
  std::optional<std::pair<ContentId, ContentReader>> reading_;
};

// Stores those of `wanted` that the store lacks and the workspace has. Returns the ones that
// neither has. It stops with EDQUOT where `need` finds no room.
Result<Nodes> copy_from_workspace(History& history, PinnedTree& workspace, const Nodes& wanted,
                                  Need need);

// Stores those of `wanted` that the store lacks, from the sandbox. A version that it no longer has
// is left out. It takes the small ones first, and stops with EDQUOT or ENOSPC at one that does not
// fit.
Status fetch(History& history, sync::Source& sandbox, const Nodes& wanted, Need need,
             const sync::TransferOptions& options = {});

// Whether a failure to store something is no more than a lack of room.
inline bool lacks_room(int code) { return code == EDQUOT || code == ENOSPC; }

}  // namespace hermitfs::history
