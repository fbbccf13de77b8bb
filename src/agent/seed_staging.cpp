#include "agent/seed_staging.h"

#include <fcntl.h>

#include "base/clock.h"
#include "base/io.h"
#include "sync/flush.h"

namespace hermitfs {
namespace {

constexpr uint32_t kAgentFolderMode = 0755;

// Through symlinks, and without a slash at the end.
SeedStaging::Path resolve_seed_target(const SeedStaging::Path& path) {
  std::error_code failed;
  SeedStaging::Path resolved = std::filesystem::weakly_canonical(path, failed);
  if (failed) resolved = path.lexically_normal();
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

// The stage of a seed that is going on, or was cut off, is no workspace.
Result<bool> holds_a_workspace(const SeedStaging::Path& root) {
  std::error_code failed;
  for (std::filesystem::directory_iterator entry(root, failed), end; entry != end;
       entry.increment(failed))
    if (!Stage::is_stage_name(entry->path().filename().native())) return true;
  if (failed && failed.value() != ENOENT) return os_error(root.native(), failed.value());
  return false;
}

// The mode of an empty folder that a rename can replace without anyone losing their rights to it.
std::optional<uint32_t> replaceable_mode(const SeedStaging::Path& root) {
  struct statx found {};
  struct statx parent {};
  std::error_code ignored;
  const bool replaceable =
      ::statx(AT_FDCWD, root.c_str(), 0, STATX_BASIC_STATS, &found) == 0 &&
      ::statx(AT_FDCWD, root.parent_path().c_str(), 0, STATX_BASIC_STATS, &parent) == 0 &&
      (found.stx_attributes & STATX_ATTR_MOUNT_ROOT) == 0 &&
      found.stx_dev_major == parent.stx_dev_major && found.stx_dev_minor == parent.stx_dev_minor &&
      found.stx_uid == ::geteuid() && ::access(root.parent_path().c_str(), W_OK) == 0 &&
      std::filesystem::is_empty(root, ignored);
  return replaceable ? std::optional<uint32_t>(found.stx_mode) : std::nullopt;
}

}  // namespace

Status SeedStaging::Destination::make_stage() {
  stage = TRY(Stage::make(in_place ? target : target.parent_path()));
  return {};
}

Result<bool> SeedStaging::Destination::publish() const {
  if (!in_place) return stage->publish_as(target.filename(), mode);
  TRY(stage->publish_by_merging());
  return true;
}

Result<std::unique_ptr<SeedStaging>> SeedStaging::prepare(const Path& root,
                                                          const Path& agent_folder,
                                                          const msg::BeginSeed& request) {
  std::unique_ptr<SeedStaging> staging(
      new SeedStaging(resolve_seed_target(root), resolve_seed_target(agent_folder)));
  staging->remove_abandoned();
  if (!request.in_place && TRY(holds_a_workspace(staging->root_))) return nullptr;

  const Path parent = staging->root_.parent_path();
  if (!request.in_place && staging->agent_folder_.parent_path() == parent &&
      staging->agent_folder_ != staging->root_ && !path_exists(parent)) {
    TRY(staging->prepare_together(request.root_mode));
    return staging;
  }
  if (!request.in_place &&
      (staging->agent_folder_ / "").native().starts_with((staging->root_ / "").native()))
    return Error{EINVAL, "the agent folder is inside the workspace; choose one beside it"};
  TRY(staging->prepare_root(request));
  if (!agent_folder.empty()) TRY(staging->prepare_agent_folder());
  return staging;
}

void SeedStaging::remove_abandoned() const {
  for (const Path& folder : {root_, root_.parent_path()}) Stage::remove_abandoned(folder);
  if (agent_folder_.empty()) return;
  for (const Path& folder :
       {agent_folder_, agent_folder_.parent_path(), root_.parent_path().parent_path()})
    Stage::remove_abandoned(folder);
}

Status SeedStaging::prepare_together(uint32_t root_mode) {
  main_ = {.target = root_.parent_path(), .mode = S_IRWXU};
  TRY(main_.make_stage());
  PinnedTree& stage = *main_.stage->tree();
  const auto make = [&](const Path& target, uint32_t mode) -> Result<std::shared_ptr<PinnedTree>> {
    const RelPath name = TRY(RelPath().child(target.filename().native()));
    TRY(stage.make(name, S_IFDIR | S_IRWXU | (mode & ACCESSPERMS)));
    return PinnedTree::pin(stage.root_path() + '/' + name.str());
  };
  build_root_in(TRY(make(root_, root_mode)));
  agent_builder_.emplace(TRY(make(agent_folder_, kAgentFolderMode)));
  return {};
}

Status SeedStaging::prepare_root(const msg::BeginSeed& request) {
  main_ = {.target = root_, .in_place = request.in_place, .mode = request.root_mode};
  if (!request.in_place && path_exists(root_)) {
    const auto mode = replaceable_mode(root_);
    if (!mode) return Error{EBUSY, root_.native() + " cannot be replaced by a rename"};
    main_.mode = *mode;
  }
  TRY(main_.make_stage());
  build_root_in(main_.stage->tree());
  return {};
}

Status SeedStaging::prepare_agent_folder() {
  agent_ = {.target = agent_folder_,
            .in_place = main_.in_place || path_exists(agent_folder_),
            .mode = kAgentFolderMode};
  if (const Status made = agent_->make_stage(); !made) {
    Error error = made.error();
    if (error.code == EACCES || error.code == EPERM || error.code == EROFS)
      error.message +=
          "; the sandbox's policy or permissions deny the agent folder: allow writing there, or "
          "choose another agent folder";
    return error;
  }
  agent_builder_.emplace(agent_->stage->tree());
  return {};
}

void SeedStaging::build_root_in(const std::shared_ptr<PinnedTree>& tree) {
  root_builder_.emplace(tree, [this, tree](const sync::Delta& last, int fd) -> Status {
    if (last.data.size() != last.wanted.size) return {};
    Attr attr = TRY(tree->stat_fd(fd));
    unsettled_.emplace_back(std::move(attr), Digest::of(last.data));
    cache_settled_digests();
    return {};
  });
}

// Nothing else writes in a stage, so a stamp may settle after its file was hashed.
void SeedStaging::cache_settled_digests() {
  for (const int64_t now_ns = wall_clock_ns(); !unsettled_.empty(); unsettled_.pop_front()) {
    const auto& [attr, digest] = unsettled_.front();
    if (!attr.stamp().is_settled(now_ns)) return;
    if (!digests_) digests_.emplace();
    digests_->add(attr.id, attr.stamp(), digest);
  }
}

// Without them, that scan only takes longer.
void SeedStaging::save_digests(const std::string& cache_path) {
  cache_settled_digests();
  if (digests_) std::ignore = digests_->save(cache_path, sync::boot_of(*main_.stage->tree()));
}

Status SeedStaging::add(msg::SeedDeltas batch) {
  auto& builder = batch.for_agent_folder ? agent_builder_ : root_builder_;
  if (!builder) return Error{EPROTO, "this seed has no agent folder"};
  return builder->apply(std::move(batch.deltas));
}

Status SeedStaging::finish() {
  TRY(root_builder_->finish());
  if (agent_builder_) TRY(agent_builder_->finish());
  if (agent_) TRY(agent_->stage->flush());
  return main_.stage->flush();
}

Result<bool> SeedStaging::publish() {
  if (agent_) TRY(agent_->publish());
  return main_.publish();
}

}  // namespace hermitfs
