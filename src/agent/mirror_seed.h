#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "agent/stage.h"
#include "sync/index.h"
#include "sync/tree_builder.h"

namespace hermitfs {

// A mirror's seed on the sandbox's disk; see sync::Peer::stage(). It notes each file's digest and
// stamp as it writes it, so that the index need not read the files back. What was not published
// goes with the object.
class MirrorSeed {
 public:
  explicit MirrorSeed(sync::Index& index) : index_(index) {}
  MirrorSeed(const MirrorSeed&) = delete;
  MirrorSeed& operator=(const MirrorSeed&) = delete;

  // After a failure, both of these fail.
  Status add(std::vector<sync::Delta> deltas);
  Status publish();

 private:
  Status make_stage();
  Status store(std::vector<sync::Delta> deltas);
  Status note_file(const sync::Delta& delta, int fd);

  sync::Index& index_;
  std::unique_ptr<Stage> stage_;  // from the first delta on
  std::optional<sync::TreeBuilder> builder_;
  sync::Index::Records records_;
  Status health_;
};

}  // namespace hermitfs
