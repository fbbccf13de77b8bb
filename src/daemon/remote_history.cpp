#include "daemon/remote_history.h"

#include <poll.h>
#include <spdlog/spdlog.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "daemon/sync_progress.h"
#include "history/migration.h"
#include "history/pull.h"
#include "history/replaced_workspace.h"
#include "history/root_removal.h"
#include "sandbox/saved_work.h"

namespace hermitfs {
namespace {

using Mark = history::RemoteRecorder::Mark;

// A program that keeps writing while no command runs gets ever fewer steps, down to one in this.
constexpr auto kLongestCutInterval = 60s;
// After a new connection, a command's start must follow the request for a session, or the command
// would be blamed for what changed before it. That takes long only while another mount has the
// turn.
constexpr auto kLongestWaitForSession = 20s;

}  // namespace

RemoteHistory::RemoteHistory(Link& link, const MountRequest& request, const Sandbox& sandbox)
    : link_(link),
      request_(request),
      sandbox_(sandbox),
      records_(!sandbox.settings().workspace->empty()),
      peer_(link, sandbox.id(), *sandbox.settings().workspace) {
  peer_.follow([this] { wakeup_.notify(); });
}

Status RemoteHistory::start(ProgressSink& user) {
  if (!records_) return {};
  {
    const Permit turn = TRY(take_turn());
    TRY(open(user));
  }
  copier_.emplace(*history_, workspace_, [this](history::Nodes lacking) {
    recorder_->fetch_later(std::move(lacking));
    wakeup_.notify();
  });
  background_ = std::jthread([this](const std::stop_token& stop) { record_in_background(stop); });
  await_session();
  return {};
}

// Other mounts of the sandbox take turns at the same history.
Result<Permit> RemoteHistory::take_turn() {
  Lock lock(mutex_);
  TRY(wait_until(changed_, lock, [this]() REQUIRES(mutex_) { return !turn_taken_; }));
  turn_taken_ = true;
  lock.unlock();
  const auto file = std::make_shared<UniqueFd>();
  const Permit turn(this, [this, file](void*) {
    *file = UniqueFd();
    const Lock release_lock(mutex_);
    turn_taken_ = false;
    changed_.notify_all();
  });
  *file = TRY(lock_history(sandbox_.state_folder()));
  return turn;
}

// A mount without a workspace still pulls to the one that an earlier mount had.
Status RemoteHistory::open(ProgressSink& user) {
  if (is_open_) return {};
  history_ = TRY(open_history(sandbox_.record(), request_.undo_quota,
                              [&](const std::string& text) { user.notice(text); }));
  TRY(history::recover_steps(*history_));
  const std::string folder =
      records_ ? *sandbox_.settings().workspace : TRY(history_->settings()).workspace;
  if (records_ || (!folder.empty() && ::access(folder.c_str(), F_OK) == 0)) {
    workspace_ = TRY(PinnedTree::pin(folder));
    const std::optional<history::PlaceRecord> original = TRY(history_->workspace());
    const bool is_known = TRY(history_->paths().find_place(workspace_->root_path())).has_value();
    const history::PlaceRecord place = TRY(history_->set_workspace(workspace_->root_path(), false));
    if (original && !is_known)
      TRY(history::inherit_bases(*history_, original->id, {place, workspace_}));
    if (TRY(history::is_replaced(*history_, *workspace_)))
      TRY(history::reset_bases(*history_, place.id, workspace_));
    TRY(history::migrate_pulls(*history_, sandbox_.state_folder(), place, false));
  }
  requests_.emplace(*history_, workspace_, sandbox_.state_folder(), request_.mountpoint);
  TRY(requests_->note_mount(link_.welcome().root_is_home()));
  recorder_.emplace(*history_, peer_,
                    history::RemoteRecorder::Options{workspace_, request_.agent_writes});
  is_open_ = true;
  return {};
}

// Without a workspace, the rules of the pull's `folder` say what the sandbox lists.
Result<Rules> RemoteHistory::rules_for(const std::string& folder) {
  return requests_->rules_of(workspace_ ? workspace_->root_path() : folder).current();
}

void RemoteHistory::await_session() {
  const auto end = Clock::now() + kLongestWaitForSession;
  while (!peer_.takes_snapshots() && link_.connection() != 0 && Clock::now() < end &&
         InterruptScope::check()) {
    Lock lock(mutex_);
    if (!problem_.empty()) return;
    changed_.wait_for(lock, 1ms);
  }
}

Result<int> RemoteHistory::record_command(const std::vector<std::string>& words,
                                          const std::function<Result<int>()>& run) {
  if (!records_) return run();
  copier_->yield();
  await_session();
  const uint64_t id = ++last_command_;
  ++commands_;
  recorder_->mark({Mark::Kind::kCommandStart, id, words});
  Result<int> status = run();
  const std::optional<int> exit = status ? std::optional(*status) : std::nullopt;
  if (!recorder_->mark({Mark::Kind::kCommandEnd, id, words, exit})) wakeup_.notify();
  --commands_;
  return status;
}

void RemoteHistory::begin_job() {
  if (!records_) return;
  ++jobs_;
  await_session();
  recorder_->mark({});
}

void RemoteHistory::end_job(std::vector<std::string> words, std::optional<int> status) {
  if (!records_) return;
  const uint64_t id = jobs_ > 0 ? history::CommandSteps::kJob : history::CommandSteps::kEarlierJob;
  if (jobs_ > 0) --jobs_;
  recorder_->mark({Mark::Kind::kCommandEnd, id, std::move(words), status});
  wakeup_.notify();
}

void RemoteHistory::on_write(const RelPath& path, bool below) {
  recorder_->note_write(path, below);
  last_write_ = Clock::now();
}

// Or the write would be taken for the work of the command that has just ended, and could replace
// it.
void RemoteHistory::before_call(const RelPath& path) {
  std::ignore = peer_.await_snapshots();
  recorder_->before_call(path);
}

Status RemoteHistory::note_outcome(Status status) {
  if (status.code() == EINTR || status.code() == ECONNRESET) return status;
  if (status.code() == ESTALE && records_)
    if (const Result<size_t> count = history::take_back_root_removal(*history_); !count)
      spdlog::warn("cannot take back the folder's removal: {}", count.error().message);
  const std::string problem = status ? "" : status.error().message;
  const Lock lock(mutex_);
  if (!status && problem != problem_) spdlog::warn("cannot record the history: {}", problem);
  problem_ = problem;
  return status;
}

// Asks for a snapshot of the changes that no command's end will bring. Returns when to call again.
std::optional<Clock::time_point> RemoteHistory::cut_when_due() {
  const auto now = Clock::now();
  if (!peer_.is_dirty()) return changed_since_ = std::nullopt;
  if (!changed_since_) {
    changed_since_ = now;
    cut_interval_ = now - last_cut_ > cut_interval_
                        ? history::kQuietStepTime
                        : std::min<Clock::duration>(2 * cut_interval_, kLongestCutInterval);
  }
  Clock::time_point due = *changed_since_ + history::kLongestOpenStep;
  if (recorder_->has_writes())
    due = std::min(due, last_write_.load() + history::kQuietStepTime);
  else if (commands_ == 0 && jobs_ == 0)
    due = *changed_since_ + cut_interval_;
  if (now < due) return due;
  recorder_->mark({});
  last_cut_ = now;
  return changed_since_ = std::nullopt;
}

// It never wakes a link that rests, since an open one may cost money.
void RemoteHistory::record_in_background(const std::stop_token& stop) {
  const InterruptScope scope([&] { return stop.stop_requested(); });
  const std::stop_callback wake(stop, [this] { wakeup_.notify(); });
  const auto pass = [this]() -> Status {
    const Permit turn = TRY(take_turn());
    if (link_.connection() == 0) return {};
    const Rules rules = TRY(rules_for({}));
    return recorder_->advance(rules);
  };
  Clock::time_point retry_at;
  for (Backoff retry(1s, 60s); !stop.stop_requested();) {
    wakeup_.clear();
    std::optional<Clock::time_point> due;
    if (link_.connection() != 0 && (peer_.is_open() || Clock::now() >= retry_at)) {
      const Status recorded = note_outcome(pass());
      changed_.notify_all();
      if (recorded) {
        retry.reset();
        due = cut_when_due();
      } else if (recorded.code() != ECONNRESET) {
        due = retry_at = Clock::now() + retry.next();
      }
    } else if (link_.connection() != 0) {
      due = retry_at;
    }
    if (!stop.stop_requested()) poll_fd(wakeup_.fd(), POLLIN, poll_timeout(due));
  }
}

Status RemoteHistory::catch_up(history::Operation& operation, const std::string& folder,
                               const std::vector<RelPath>& named) {
  const Rules rules = TRY(rules_for(folder));
  TRY(note_outcome(recorder_->catch_up(rules, sync::ScanMode::kBarrier, operation.progress)));
  const Rules wider = TRY(history::rules_revealing(*history_, rules, {named.begin(), named.end()}));
  if (wider.source() != rules.source())
    TRY(recorder_->catch_up(wider, sync::ScanMode::kBarrier, operation.progress));
  operation.sandbox = &*recorder_;
  return {};
}

Result<ctl::SyncResult> RemoteHistory::operate(bool dry_run, ProgressSink& caller,
                                               const Work& work) {
  const Permit open_link = link_.hold();
  Permit turn = TRY(take_turn());
  TRY(open(caller));
  history::Operation operation{*history_, workspace_, nullptr, dry_run, show_sync_progress(caller)};
  const Result<HistoryReport> report = requests_->finish(operation, work(operation));
  if (!records_) peer_.close();
  turn.reset();
  wakeup_.notify();  // for a session that was opened under wider rules
  return show_report(TRY(report), caller);
}

Result<ctl::SyncResult> RemoteHistory::sync(ProgressSink& caller) {
  if (!records_) return ctl::SyncResult{};
  return operate(false, caller, [this](history::Operation& operation) -> Status {
    const Rules rules = TRY(rules_for({}));
    TRY(note_outcome(recorder_->catch_up(rules, sync::ScanMode::kFull, operation.progress)));
    TRY(note_outcome(recorder_->record_ignored(rules, operation.progress)));
    for (const auto& [path, error] : TRY(recorder_->fetch_pending(operation.progress)))
      operation.problems.set(path, {sync::Problem::Topic::kHeld,
                                    error.message + ", or pull it while the sandbox has it", true});
    return history_->tables().flush();
  });
}

void RemoteHistory::close_steps(ProgressSink& caller) {
  if (!records_ || (link_.connection() == 0 && !recorder_->is_behind())) return;
  if (link_.connection() != 0) recorder_->mark({});
  wakeup_.notify();
  Lock lock(mutex_);
  const auto end = Clock::now() + kLongestWaitForSteps;
  while (recorder_->has_marks() && problem_.empty() && link_.connection() != 0 &&
         Clock::now() < end)
    changed_.wait_for(lock, 10ms);
  const std::string problem = problem_;
  lock.unlock();
  if (!problem.empty())
    caller.notice("the latest changes are not recorded: " + problem);
  else if (recorder_->has_marks() || link_.connection() == 0)
    caller.notice(kStillRecording);
}

Result<ctl::SyncResult> RemoteHistory::pull(const ctl::Pull& request, ProgressSink& caller) {
  return operate(request.dry_run, caller, [&](history::Operation& operation) -> Status {
    const std::string folder = TRY(requests_->destination_of(request));
    const Status current =
        catch_up(operation, folder, request.accepts_paths ? request.paths : std::vector<RelPath>());
    // What is recorded can be pulled after the sandbox has gone.
    if (!current && (!records_ || current.code() == EINTR)) return current;
    if (!current && !request.at)
      operation.problems.announce(
          "this is what was last recorded, since the rest cannot be: " + current.error().message,
          true);
    TRY(peer_.check_apart(folder));
    return requests_->pull(operation, request);
  });
}

Result<ctl::SyncResult> RemoteHistory::push(const ctl::Push& request, ProgressSink& caller) {
  return operate(request.dry_run, caller, [&](history::Operation& operation) -> Status {
    if (workspace_) TRY(catch_up(operation, {}, request.paths));
    return requests_->push(operation, request);
  });
}

Result<ctl::SyncResult> RemoteHistory::undo(const ctl::Undo& request, ProgressSink& caller) {
  return operate(request.dry_run, caller, [&](history::Operation& operation) -> Status {
    const Status current = workspace_ ? catch_up(operation, {}, request.paths) : Status();
    if (current.code() == EINTR) return current;
    // A pull can be undone without the sandbox, but not in place of a later command.
    if (!current && !request.step && !request.redo && recorder_->has_unrecorded_command())
      return current.error().within(
          "the latest command is not recorded yet, so only `undo --step N` can be used");
    if (!current)
      operation.problems.announce("the sandbox is left as it is: " + current.error().message);
    const Result<history::Undone> undone = requests_->undo(operation, request);
    if (undone.code() == ENOENT && !workspace_)
      return Error{
          ENOENT, undone.error().message + ": without --workspace, remote mode records only pulls"};
    return undone ? Status() : undone.error();
  });
}

void RemoteHistory::add_status(nlohmann::json& report) const {
  if (!is_open_) return;
  Lock lock(mutex_);
  const std::string problem = problem_;
  lock.unlock();
  requests_->add_status(report, problem);
}

void RemoteHistory::finish(ProgressSink& user) {
  if (!records_) return;
  copier_->yield();
  // The agent takes a moment to say that something has changed, so it is asked in any case.
  const uint64_t received = link_.status().bytes_received;
  close_steps(user);
  // A large step is waited for, but not a link that has stayed silent all that time.
  const bool is_arriving = (recorder_->has_marks() || recorder_->has_ignored()) &&
                           link_.status().bytes_received > received;
  // A sync also names the versions that found no room.
  if (link_.connection() != 0 && (is_arriving || recorder_->has_lacked_room()))
    if (const auto synced = sync(user); !synced)
      user.notice("the latest changes are not recorded; the next mount does that: " +
                  synced.error().message);
  background_ = {};
  std::ignore = history_->tables().flush();
}

}  // namespace hermitfs
