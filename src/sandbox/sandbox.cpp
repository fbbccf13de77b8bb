#include "sandbox/sandbox.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>
#include <mutex>

#include "backends/backend.h"
#include "base/text.h"
#include "sandbox/kept_undo.h"
#include "sandbox/locks.h"
#include "sandbox/preparation.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/removal.h"

namespace hermitfs {
namespace {

// Before a machine is paid for.
Status check_host_folder(const Settings::Text& folder) {
  if (folder->empty()) return {};
  const std::string what = fmt::format("{} {}", folder.origin, printable(*folder));
  struct stat found {};
  TRY(check_call(::stat(folder->c_str(), &found), what));
  return S_ISDIR(found.st_mode) ? Status() : os_error(what, ENOTDIR);
}

class RecordedSandbox final : public Sandbox {
 public:
  RecordedSandbox(Registry registry, std::string mountpoint, Notify notify)
      : registry_(std::move(registry)),
        mountpoint_(std::move(mountpoint)),
        notify_(std::move(notify)) {}

  ~RecordedSandbox() override {
    if (!mark_) return;
    if (record_.was_served()) touch();
    mark_.reset();
    if (!record_.was_served() && !rents_machines(*settings_.backend))
      std::ignore = drop_unused_record();
  }

  Status acquire(const Settings& asked) {
    const SandboxLock lock = TRY(SandboxLock::take(asked.source(), notify_));
    Status provided = provide(asked, lock);
    if (provided.code() == kMachineGone && !*asked.attach_only) {
      TRY(forget_dead(provided.error()));
      provided = provide(asked, lock);
    }
    TRY(provided);
    state_folder_ = TRY(record_.state_folder());
    cache_folder_ = TRY(record_.cache_folder());
    id_ = record_.id;
    mark_.emplace(TRY(MountMark::make(record_, mountpoint_)));
    return {};
  }

  const Settings& settings() const override { return settings_; }
  const std::string& id() const override { return id_; }
  const std::string& state_folder() const override { return state_folder_; }
  const std::string& cache_folder() const override { return cache_folder_; }

  LinkOptions link_options() override { return backend_->link_options(record_, mountpoint_); }

  Status prepare(Link& link, const Progress& progress) override {
    const SandboxLock lock = TRY(SandboxLock::take(record_.source, notify_));
    if (auto latest = TRY(registry_.find(record_.source)); latest && latest->id == id_)
      record_ = std::move(*latest);
    else
      return Error{ESTALE, printable(record_.source) + " was replaced just now; mount it again"};
    return prepare_root(link, *backend_, settings_, {registry_, record_, lock.fd()}, progress,
                        notify_);
  }

  bool lends_terminals() const override { return *settings_.backend == BackendKind::kOpenShell; }

  Result<std::unique_ptr<Terminal>> open_terminal(const CommandSpec& spec) override {
    return backend_->open_terminal(spec);
  }

  void set_stage(MountStage stage) override {
    if (const Status stored = mark_->set_stage(stage); !stored)
      spdlog::warn("{}", stored.error().message);
  }

  void mark_used() override {
    const std::lock_guard lock(mutex_);
    if (Clock::now() - touched_ > 5min) touch();
  }

  std::optional<WallTime> expiry() const override {
    if (record_.expires_s == 0) return std::nullopt;
    return time_from_seconds(record_.expires_s);
  }

  std::optional<WallTime> save_time() const override {
    if (!saves_work()) return std::nullopt;
    return time_to_save(record_);
  }

  Result<std::string> save_work(Link& link) override {
    if (!saves_work()) return std::string();
    std::unique_lock lock(mutex_);
    const std::string path = TRY(registry_.reserve_archive(record_));
    lock.unlock();
    return archive_work(link, record_, path);
  }

 private:
  bool saves_work() const { return record_.expires_s != 0 && record_.owned; }

  Status provide(const Settings& asked, const SandboxLock& lock) {
    std::optional<SandboxRecord> found = TRY(registry_.find(asked.source()));
    if (found && TRY(withdraw_failed_request(asked, {registry_, *found, lock.fd()}))) found.reset();
    if (found) {
      record_ = std::move(*found);
      TRY(follow_record(asked));
      // A sandbox has one mirror at a time.
      if (*settings_.mode == Mode::kMirror) TRY(await_ending_mounts(record_, notify_));
    } else {
      settings_ = asked;
      record_ = TRY(new_record(asked));
      TRY(mention_namesakes());
    }
    backend_ = Backend::create(settings_);
    TRY(backend_->admit(mountpoint_));

    const Reservation reservation{registry_, record_, lock.fd()};
    TRY(backend_->provision(reservation, notify_));
    record_.state = SandboxRecord::State::kReady;
    record_.used_s = seconds_of(wall_time_now());
    return reservation.store();
  }

  // A creation that failed must not bind the next mount to its flags.
  Result<bool> withdraw_failed_request(const Settings& asked, const Reservation& reservation) {
    const SandboxRecord& record = reservation.record;
    if (!record.never_ready() || !record.owned || *asked.attach_only) return false;
    const MergedSettings merged = TRY(merge_with_record(asked, record));
    const Result<bool> withdrawn = Backend::create(TRY(settings_to_reach(record, asked)))
                                       ->withdraw(reservation, !merged.conflict.empty());
    // Without the provider's word the request stands, and its replay will name the trouble.
    if (withdrawn.code() == EINTR) return withdrawn.error();
    if (!withdrawn || !*withdrawn) return false;
    TRY(registry_.forget(record));
    return true;
  }

  // Other settings need no recreate if the machine is gone anyway.
  Error refuse_conflict(const Settings& asked, const std::string& conflict) const {
    if (rents_machines(*asked.backend) && !*asked.attach_only) {
      const Status found = Backend::create(TRY(settings_to_reach(record_, asked)))->look(record_);
      if (found.code() == kMachineGone) return found.error();
    }
    return {EEXIST, conflict};
  }

  Status follow_record(const Settings& asked) {
    if (record_.removing())
      return Error{EBUSY, fmt::format("the removal of {} is unfinished; finish it with {}",
                                      printable(record_.source), recreate_command(record_.source))};
    MergedSettings merged = TRY(merge_with_record(asked, record_));
    if (!merged.conflict.empty()) return refuse_conflict(asked, merged.conflict);
    for (const std::string& notice : merged.notices) notify_(notice);
    settings_ = std::move(merged.settings);
    record_.options = options_to_record(settings_);
    return {};
  }

  // Whoever changes the backend and keeps the name may well expect to keep the files.
  Status mention_namesakes() {
    if (*settings_.backend == BackendKind::kSsh) return {};
    for (const SandboxRecord& other : TRY(registry_.all()))
      if (other.source.ends_with("://" + *settings_.name))
        notify_(
            fmt::format("{} is on another backend and keeps its own files; to be rid of it, a "
                        "recreate is needed: {}",
                        printable(other.source), recreate_command(other.source)));
    return {};
  }

  // Drops the record of a machine that is proved gone, so that a new one can take its name.
  Status forget_dead(const Error& proof) {
    TRY(await_ending_mounts(record_, notify_));
    if (const auto mountpoints = TRY(mountpoints_of(record_));
        std::ranges::count(mountpoints, mountpoint_) != std::ssize(mountpoints))
      return Error{proof.code, fmt::format("{}. Unmount it everywhere ({}) to get a new one",
                                           proof.message, printable(mountpoints.front()))};
    std::string notice = proof.message + "; making a new one";
    for (const SavedWork& work : TRY(registry_.saved_work()))
      if (work.path.find(record_.id) != std::string::npos)
        notice += ". The old one's work is in " + printable(work.path);
    notify_(notice);
    if (const std::string undo = TRY(keep_undo(record_)); !undo.empty())
      notify_(explain_kept_undo(undo));
    return registry_.forget(record_);
  }

  void touch() {
    touched_ = Clock::now();
    if (const Status stored = registry_.touch(record_); !stored)
      spdlog::warn("{}", stored.error().message);
  }

  // A mistyped host or a missing bubblewrap should leave nothing for `list` to show.
  Status drop_unused_record() {
    const SandboxLock lock = TRY(SandboxLock::take(record_.source, [](const std::string&) {}));
    const std::optional<SandboxRecord> latest = TRY(registry_.find(record_.source));
    if (!latest || latest->was_served() || latest->seeding || !latest->agent_folder.empty() ||
        !TRY(mountpoints_of(*latest)).empty())
      return {};
    return registry_.forget(*latest);
  }

  std::mutex mutex_;  // for registry_ and touched_, once prepare() has returned
  Registry registry_;
  Clock::time_point touched_ = Clock::now();
  const std::string mountpoint_;
  const Notify notify_;
  Settings settings_;
  SandboxRecord record_;  // constant once prepare() has returned
  std::string id_;
  std::string state_folder_;
  std::string cache_folder_;
  std::unique_ptr<Backend> backend_;
  std::optional<MountMark> mark_;
};

}  // namespace

Result<std::unique_ptr<Sandbox>> Sandbox::acquire(const Settings& settings,
                                                  const std::string& mountpoint, Notify notify) {
  TRY(check_host_folder(settings.workspace));
  TRY(check_host_folder(settings.agent_workspace));
  if (!notify) notify = [](const std::string&) {};
  Registry registry = TRY(Registry::open(notify));
  auto sandbox =
      std::make_unique<RecordedSandbox>(std::move(registry), mountpoint, std::move(notify));
  TRY(sandbox->acquire(settings));
  return sandbox;
}

}  // namespace hermitfs
