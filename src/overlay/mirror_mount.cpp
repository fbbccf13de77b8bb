#include "overlay/mirror_mount.h"

#include <spdlog/spdlog.h>

#include <thread>

#include "base/interrupt.h"
#include "overlay/moves.h"
#include "overlay/overlay_tree.h"

namespace hermitfs::overlay {
namespace {

// A staged file that is closed goes on to its side once it has been left alone for this long.
constexpr auto kStagingTime = 1s;

// Passes on what makes the kernel's pages of a sandbox's file stale. The kernel trusts none of the
// sandbox's names or attributes, and is told of a name that is gone only so that it frees its node.
class ContentObserver final : public TreeObserver {
 public:
  ContentObserver(Identities& identities, Mount& mount) : identities_(identities), mount_(mount) {}

  void name_changed(const RelPath& path) override {
    mount_.local_changes().drop_name(path, [this](const FileId& id, uint32_t) {
      return identities_.stored(id).side == Side::kSandbox;
    });
  }
  void attributes_changed(const RelPath&) override {}
  void watch_lost(const RelPath&) override {}
  void file_changed(const FileId& id, bool content) override {
    if (content) mount_.observer().file_changed(identities_.shown({Side::kSandbox, id}), true);
  }

 private:
  Identities& identities_;
  Mount& mount_;
};

// Sync goes on in the background with a pass that has made way for another caller.
Status run_barrier(sync::Engine& engine) {
  const Status synced = engine.run_barrier({.scan_mode = sync::ScanMode::kBarrier});
  return synced.code() == sync::kPaused ? Status() : synced;
}

class OverlayMount final : public MirrorMount {
 public:
  OverlayMount(Link& link, sync::Engine& engine, const MirrorMountOptions& options,
               std::unique_ptr<Staging> staging)
      : link_(link),
        remote_(RemoteTree::create(link, options.cache_folder, false)),
        sides_(options.workspace, link, *remote_, std::move(staging),
               {options.while_sync_waits, [&engine] { return run_barrier(engine); }, engine}),
        tree_(make_overlay_tree(sides_, kept_)) {
    if (!options.trust_git)
      git_guard_ = GitGuard::create(*tree_, {link.welcome().root.value_or(RootInfo{}).path,
                                             options.mountpoint, options.executable});
    sides_.on_staged([this] { wake(false); });
    link.on_connected([this] { wake(true); });
    engine.on_planned([this](const Rules& rules, const sync::Row& row, bool held) {
      if (sides_.names().hear(rules, row, held)) wake(true);
    });
    background_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }
  ~OverlayMount() override {
    remote_->observe(nullptr);
    kept_.report_to(nullptr);
  }

  Result<Mount*> mount(MountOptions options) override {
    options.root_path = sides_.workspace()->root_path();
    mount_ = TRY(Mount::create(git_guard_ ? *git_guard_ : *tree_, options));
    remote_->observe(&observer_.emplace(sides_.identities(), *mount_));
    kept_.report_to(&mount_->local_changes());
    return mount_.get();
  }

  Status before_barrier() override {
    for (const RelPath& path : sides_.staging().within({})) TRY(unstage(sides_, path));
    return {};
  }

  void catch_up() override {
    kept_.catch_up();
    mount_->catch_up();
  }

  Status after_sync() override {
    if (sides_.names().has_any_within({})) TRY(sides_.hear_of_sync());
    kept_.doubt_all();
    catch_up();
    return {};
  }

  RemoteTree& sandbox() override { return *remote_; }
  const GitGuard* git_guard() const override { return git_guard_.get(); }

 private:
  void wake(bool must_load) {
    const Lock lock(mutex_);
    must_load_ |= must_load;
    has_work_ = true;
    woken_.notify_all();
  }

  // It uses the link only while that is up anyway.
  void run(const std::stop_token& stop) {
    const InterruptScope scope([&] { return stop.stop_requested(); });
    const std::stop_callback on_stop(stop, [this] { wake(false); });
    while (!stop.stop_requested()) {
      const bool must_return = unstage_idle_files();
      Lock lock(mutex_);
      const auto has_work = [this]() REQUIRES(mutex_) { return has_work_; };
      if (must_return)
        woken_.wait_for(lock, kStagingTime / 2, has_work);
      else
        woken_.wait(lock, has_work);
      has_work_ = false;
      const bool must_load = std::exchange(must_load_, false);
      lock.unlock();
      if (must_load) sides_.entries().load();
    }
  }

  // True if a file is left for later. One that fails waits for the next barrier, which reports it.
  bool unstage_idle_files() {
    bool left = false;
    for (const RelPath& path : sides_.staging().within({})) {
      if (link_.connection() == 0) return false;
      const Result<Attr> attr = sides_.staging().tree().stat(path);
      if (!attr) continue;
      const std::chrono::nanoseconds age(wall_clock_ns() - attr->ctime_ns);
      if (std::chrono::abs(age) < kStagingTime ||
          sides_.files().is_open(sides_.identities().shown({Side::kStaging, attr->id})))
        left = true;
      else if (const Status moved = unstage(sides_, path); !moved)
        spdlog::warn("{}", moved.error().message);
    }
    return left;
  }

  Link& link_;
  const std::unique_ptr<RemoteTree> remote_;
  Sides sides_;
  KeptEntries kept_{sides_};
  const std::unique_ptr<Tree> tree_;
  std::unique_ptr<GitGuard> git_guard_;
  std::unique_ptr<Mount> mount_;
  std::optional<ContentObserver> observer_;

  Mutex mutex_;
  std::condition_variable woken_;
  bool has_work_ GUARDED_BY(mutex_) = false;
  bool must_load_ GUARDED_BY(mutex_) = false;
  std::jthread background_;
};

}  // namespace
}  // namespace hermitfs::overlay

namespace hermitfs {

Result<std::unique_ptr<MirrorMount>> MirrorMount::create(Link& link, sync::Engine& engine,
                                                         const MirrorMountOptions& options) {
  auto staging = TRY(overlay::Staging::open(options.state_folder + "/staged"));
  return std::make_unique<overlay::OverlayMount>(link, engine, options, std::move(staging));
}

}  // namespace hermitfs
