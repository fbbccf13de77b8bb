// The Bridge's life: what it does unasked, and what it reports.

#include "git/bridge.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <filesystem>

#include "base/io.h"
#include "base/text.h"
#include "git/inbound.h"
#include "tree/tree_walk.h"

namespace hermitfs::git {
namespace {

constexpr auto kHostPollInterval = 1s;
constexpr auto kGitRetryInterval = 30s;
// A fetch that is refused may have moved gigabytes.
constexpr auto kLongestKeepRetry = 1h;
constexpr size_t kMaxBranchesNamed = 10;

// The packs that went up are not the sandbox's doing, but they are few beside the limit.
uint64_t size_of_packs(const Store& store) {
  uint64_t total = 0;
  for (const std::filesystem::path& file : list_folder(store.path() + "/objects/pack"))
    if (struct stat found{}; ::stat(file.c_str(), &found) == 0) total += found.st_size;
  return total;
}

}  // namespace

Bridge::Bridge(Link& link) : link_(link) {
  link.on<msg::GitRefsChanged>([this](const msg::GitRefsChanged& event) {
    note_refs(event.refs);
    return Status();
  });
  link.on_connected([this] {
    if (const Lock lock(mutex_); !watching_) return;
    watch_refs();
  });
}

void Bridge::watch_refs() {
  std::ignore = link_.send(msg::ReadGitRefs{.watch = true}, [this](const Result<GitRefs>& refs) {
    if (refs) note_refs(*refs);
  });
}

void Bridge::note_refs(const GitRefs& refs) {
  Tips tips = Tips::checked(refs);
  const Lock lock(mutex_);
  exists_ = refs.exists;
  if (tips == tips_) return;
  tips_ = std::move(tips);
  unkept_ = true;
  changed_.notify_all();
}

Status Bridge::start(BridgeOptions options, ProgressSink& user) {
  options_ = std::move(options);
  if (options_.workspace.empty()) return {};
  rules_.emplace(options_.workspace, link_.welcome().root_is_home());
  const Status outcome = [&]() -> Status {
    workspace_ = TRY(Workspace::find(options_.workspace, options_.umask));
    {
      const Lock lock(mutex_);
      watching_ = true;
    }
    // With nothing to set up, the mount need not wait for the answer.
    if (!workspace_ && !TRY(Store::peek(Store::path_in(options_.state_folder))).state.wanted)
      return watch_refs(), Status();
    const GitRefs found = TRY(link_.call(msg::ReadGitRefs{.watch = true}));
    note_refs(found);
    return set_up(found, user);
  }();
  if (outcome.code() == EINTR) return outcome;
  if (const Status said = Status(outcome).within("the sandbox's git repository is not set up");
      record(Task::kBuild, said))
    user.notice(said.error().message);
  background_ = std::jthread([this](const std::stop_token& stop) { work_in_background(stop); });
  return {};
}

bool Bridge::record(Task task, const Status& outcome) {
  if (outcome.code() == EINTR) return false;
  const Lock lock(mutex_);
  if (outcome) return problems_.erase(task), false;
  if (std::exchange(problems_[task], outcome.error().message) == outcome.error().message)
    return false;
  spdlog::info("{}", outcome.error().message);
  return true;
}

Result<Exclusions> Bridge::exclusions() const {
  return Exclusions::read(TRY(rules()), workspace_, options_.mirror);
}

Status Bridge::keep_unasked() {
  if (const Lock lock(mutex_); !exists_ || tips_.ids.empty()) return {};
  Store store = TRY(open_store());
  if (const Lock lock(mutex_); tips_ == store.tips) return {};
  const uint64_t used = size_of_packs(store);
  return keep(store, kMaxFetchSize - std::min(used, kMaxFetchSize));
}

// Git replaces these files by a rename, so a change always shows.
std::string Bridge::stamp_of_host_head() const {
  const std::string& git_dir = workspace_->repository.git_dir;
  const std::string& common = workspace_->common_dir;
  std::string stamp = read_file(git_dir + "/HEAD", RelPath::kMaxLength).value_or({});
  if (const size_t name = stamp.find("refs/"); name != std::string::npos)
    stamp +=
        read_file(common + '/' + stamp.substr(name, stamp.size() - name - 1), 256).value_or({});
  for (const std::string& path : {common + "/packed-refs", common + "/reftable/tables.list",
                                  git_dir + "/reftable/tables.list"})
    if (struct stat found{}; ::stat(path.c_str(), &found) == 0)
      stamp += fmt::format(" {} {}.{}", found.st_ino, found.st_ctim.tv_sec, found.st_ctim.tv_nsec);
  return stamp;
}

// The stamp is stored last, so that a command waits for a follow that is under way.
void Bridge::follow_if_host_moved(ProgressSink* caller) {
  if (!built_ || !options_.mirror) return;
  std::string stamp = stamp_of_host_head();
  if (const Lock lock(mutex_); !exists_ || stamp == followed_stamp_) return;
  Status followed = follow_host().within("the sandbox's branch is behind the host's");
  if (followed.code() == EINTR) return;
  // Where there is no git, nobody is misled. It is tried again, in case git gets installed.
  if (record(Task::kFollow, followed) && caller && followed.code() != ENOSYS)
    caller->notice(followed.error().message);
  const Lock lock(mutex_);
  followed_stamp_ = std::move(stamp);
}

void Bridge::before_command(ProgressSink& caller) { follow_if_host_moved(&caller); }

// A resting link is left to rest, since an open one may cost money.
void Bridge::work_in_background(const std::stop_token& stop) {
  const InterruptScope scope([&] { return stop.stop_requested(); });
  const std::stop_callback wake(stop, [this] {
    const Lock lock(mutex_);
    changed_.notify_all();
  });
  Clock::time_point retry_at = Clock::now() + kGitRetryInterval;
  Backoff keep_retry(kGitRetryInterval, kLongestKeepRetry);
  DueTime keep_at;
  for (bool up = true; !stop.stop_requested();) {
    Lock lock(mutex_);
    changed_.wait_for(lock, kHostPollInterval,
                      [&]() REQUIRES(mutex_) { return stop.stop_requested() || (up && unkept_); });
    lock.unlock();
    up = link_.status().state == LinkStatus::State::kUp;
    if (!up) continue;

    lock.lock();
    const bool retries = Clock::now() >= retry_at;
    const bool keeps = std::exchange(unkept_, false) || (keep_at && Clock::now() >= *keep_at);
    if (retries && problems_.contains(Task::kFollow)) followed_stamp_.clear();
    lock.unlock();
    if (retries) retry_at = Clock::now() + kGitRetryInterval;
    if (keeps) {
      const Status kept = keep_unasked().within("the host has no copy of the sandbox's commits");
      record(Task::kKeep, kept);
      if (kept) keep_retry.reset();
      keep_at = kept ? DueTime() : Clock::now() + keep_retry.next();
    }
    follow_if_host_moved(nullptr);
  }
}

BridgeStatus Bridge::status() const {
  Lock lock(mutex_);
  BridgeStatus report{.built = built_, .exists = exists_, .branch = short_name(tips_.branch)};
  if (!problems_.empty()) report.problem = problems_.begin()->second;
  const Tips tips = tips_;
  lock.unlock();
  if (!workspace_) return report;

  const Result<Store> store = Store::peek(Store::path_in(options_.state_folder));
  const auto waiting = store ? refs_not_home(*store, workspace_->repository, tips) : store.error();
  if (!waiting) return report.problem = waiting.error().message, report;
  for (const std::string& ref : *waiting)
    if (ref == "HEAD" || ref.starts_with(kBranchPrefix)) report.waiting.push_back(short_name(ref));
  return report;
}

Status Bridge::keep_now() {
  if (options_.workspace.empty()) return {};
  read_refs();
  return keep_unasked();
}

void Bridge::read_refs() {
  if (const Result<GitRefs> refs = link_.call(msg::ReadGitRefs{})) note_refs(*refs);
}

void Bridge::finish(ProgressSink& user) {
  background_ = {};
  if (options_.workspace.empty()) return;
  const bool is_up = link_.status().state == LinkStatus::State::kUp;
  if (is_up && (workspace_ || status().exists)) read_refs();
  std::vector<std::string> waiting = status().waiting;
  // The first copy of a repository that hermitfs did not build is its whole history, which is not
  // worth the wait if the host has it all.
  const bool is_needed = built_ || !workspace_ || !waiting.empty();
  const Status kept = is_up && is_needed ? keep_unasked() : Status();
  if (waiting.empty()) {
    if (!kept && !workspace_)
      user.notice("the host has no copy of the sandbox's commits: " + kept.error().message);
    return;
  }
  if (waiting.size() > kMaxBranchesNamed) {
    waiting.resize(kMaxBranchesNamed);
    waiting.emplace_back("...");
  }
  user.notice(fmt::format(
      "the sandbox has commits that have not come home, on {}; mount it again, and run `hermitfs "
      "pull --commits`{}",
      fmt::join(waiting, ", "), kept ? "" : ". The host has no copy: " + kept.error().message));
}

}  // namespace hermitfs::git
