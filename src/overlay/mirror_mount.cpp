#include "overlay/mirror_mount.h"

#include "policy/mirror_view.h"

namespace hermitfs {
namespace {

class OverlayMount final : public MirrorMount {
 public:
  OverlayMount(Link& link, MirrorMountOptions options, std::unique_ptr<Tree> view)
      : options_(std::move(options)),
        remote_(RemoteTree::create(link, options_.cache_folder)),
        view_(std::move(view)) {}

  Result<Mount*> mount(MountOptions options) override {
    options.root_path = options_.workspace->root_path();
    mount_ = TRY(Mount::create(*view_, options));
    return mount_.get();
  }

  Status before_barrier() override { return {}; }
  void catch_up() override { mount_->catch_up(); }
  RemoteTree& sandbox() override { return *remote_; }
  const GitGuard* git_guard() const override { return nullptr; }

 private:
  const MirrorMountOptions options_;
  const std::unique_ptr<RemoteTree> remote_;
  const std::unique_ptr<Tree> view_;
  std::unique_ptr<Mount> mount_;
};

}  // namespace

Result<std::unique_ptr<MirrorMount>> MirrorMount::create(Link& link, sync::Engine& /*engine*/,
                                                         MirrorMountOptions options) {
  auto view = TRY(make_mirror_view(options.workspace, link.welcome().root_is_home()));
  return std::make_unique<OverlayMount>(link, std::move(options), std::move(view));
}

}  // namespace hermitfs
