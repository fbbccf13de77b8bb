#pragma once

#include <deque>
#include <filesystem>
#include <memory>
#include <optional>

#include "agent/stage.h"
#include "sync/digest_cache.h"
#include "sync/tree_builder.h"
#include "wire/seed_messages.h"

namespace hermitfs {

// One seed on the sandbox's disk, from its stages to their publication. Until then, nothing but a
// stage is written.
class SeedStaging {
 public:
  using Path = std::filesystem::path;

  // Null if the root holds a workspace already. Both paths are absolute, or `agent_folder` empty.
  static Result<std::unique_ptr<SeedStaging>> prepare(const Path& root, const Path& agent_folder,
                                                      const msg::BeginSeed& request);

  Status add(msg::SeedDeltas batch);
  // After the last batch: puts all of it on the disk, so that no power cut can empty a published
  // file.
  Status finish();
  // Before publish(): stores the digests of the root's small files, so that the first scan for the
  // history need not read them back.
  void save_digests(const std::string& cache_path);
  // False if another seed was published first.
  Result<bool> publish();
  // Call it again after publish(): an agent that was cut off may have held its stage until then.
  void remove_abandoned() const;

 private:
  // A stage, and the folder that it becomes or is merged into.
  struct Destination {
    Path target;
    bool in_place = false;
    uint32_t mode = 0;
    std::unique_ptr<Stage> stage;

    Status make_stage();
    Result<bool> publish() const;
  };

  SeedStaging(Path root, Path agent_folder)
      : root_(std::move(root)), agent_folder_(std::move(agent_folder)) {}
  Status prepare_together(uint32_t root_mode);
  Status prepare_root(const msg::BeginSeed& request);
  Status prepare_agent_folder();
  void build_root_in(const std::shared_ptr<PinnedTree>& tree);
  void cache_settled_digests();

  const Path root_;
  const Path agent_folder_;
  Destination main_;  // the root, or the folder that holds it and the agent's; published last
  std::optional<Destination> agent_;
  std::optional<sync::TreeBuilder> root_builder_;
  std::optional<sync::TreeBuilder> agent_builder_;
  std::optional<sync::DigestCache> digests_;       // from the first that is added on
  std::deque<std::pair<Attr, Digest>> unsettled_;  // the latest files, whose stamps are too young
};

}  // namespace hermitfs
