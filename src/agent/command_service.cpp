// The agent's part in commands: it starts their supervisors, finds them again, and relays between
// them and the host. It keeps nothing that a later agent would need.

#include <fcntl.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <map>

#include "agent/command_record.h"
#include "agent/frame_socket.h"
#include "agent/services.h"
#include "agent/supervisor.h"
#include "agent/supervisor_spawner.h"
#include "base/digest.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxRunningJobs = 100;

Result<UniqueFd> open_command_folder(const PinnedTree& tree, const RelPath& folder) {
  // Links are followed: the command could do as much itself.
  const UniqueFd root = TRY(tree.open_fd({}, O_PATH | O_DIRECTORY));
  return own_fd(
      ::openat(root.get(), ("./" + folder.str() + "/.").c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC),
      folder.str());
}

msg::CommandEnded failed_command(const Error& error) {
  return {.outcome = msg::CommandEnded::Outcome::kFailed, .problem = error.message};
}

std::string short_digest(const std::string& text) { return Digest::of(text).hex().substr(0, 16); }

class CommandService final : public Service {
 public:
  explicit CommandService(Agent& agent)
      : agent_(agent),
        folder_(command_records_folder(agent.state_folder())),
        spawner_(agent.inherited_umask()) {
    Server& server = agent.server();
    server.handle<msg::StartCommand>([this](msg::StartCommand request) {
      await_start(std::move(request));
      return Done{};
    });
    server.handle<msg::FollowCommand>([this](const msg::FollowCommand& request) {
      follow(request);
      return Done{};
    });
    server.handle<msg::ControlCommand>([this](msg::ControlCommand request) {
      if (const auto follower = find(request.id)) control(*follower, std::move(request));
      return Done{};
    });
    server.handle<msg::GrantOutput>([this](const msg::GrantOutput& request) {
      if (const auto follower = find(request.id)) follower->supervisor->send(request);
      return Done{};
    });
    server.handle<msg::ReleaseCommand>([this](const msg::ReleaseCommand& request) {
      if (const auto follower = find(request.id)) follower->supervisor->send(request);
      followers_.erase(request.id);
      return Done{};
    });
    server.handle<msg::ListJobs>([this](msg::ListJobs) { return list_jobs(); });
    send_host_alive();
  }

  // An earlier daemon of this mount is gone for good, and so nobody waits for its commands.
  void greeted(const msg::Hello& hello) override {
    const std::string mount_prefix = "exec-" + short_digest(hello.mount_key) + "-";
    command_stem_ = folder_ + "/" + mount_prefix + std::to_string(hello.incarnation) + "-";
    for (const CommandRecord& record : CommandRecord::list(folder_, mount_prefix)) {
      if (record.stem().starts_with(command_stem_)) continue;
      if (Result<UniqueFd> socket = record.connect()) {
        FrameSocket supervisor(agent_.loop(), nullptr, nullptr);
        supervisor.open(std::move(*socket));
        supervisor.send(msg::ReleaseCommand{});
      } else {
        record.remove();
      }
    }
    remove_old_command_records(folder_);
  }

 private:
  struct Follower {
    uint64_t id = 0;
    std::unique_ptr<FrameSocket> supervisor;  // open once there is one
    // Set while the command waits for its start, with the requests that came meanwhile.
    std::optional<std::vector<msg::ControlCommand>> early;
    bool ended = false;
  };

  std::shared_ptr<Follower> find(uint64_t id) const {
    const auto found = followers_.find(id);
    return found == followers_.end() ? nullptr : found->second;
  }

  std::shared_ptr<Follower> add_follower(uint64_t id) {
    const auto follower = std::make_shared<Follower>();
    follower->id = id;
    follower->supervisor = std::make_unique<FrameSocket>(
        agent_.loop(), [this, id](const Frame& frame) { relay(id, frame); },
        [this, id] { end(id, lost_command()); });
    return followers_[id] = follower;
  }

  // Jobs belong to the workspace, so that any mount of it finds them, however it spells the path.
  std::string job_prefix() const {
    std::error_code ignored;
    const auto root = std::filesystem::weakly_canonical(agent_.root_path(), ignored);
    return std::string(kJobRecordPrefix) + short_digest(root) + "-";
  }

  CommandRecord record_of(const msg::FollowCommand& request) const {
    return CommandRecord(request.job != 0
                             ? folder_ + "/" + job_prefix() + format_job_id(request.job)
                             : command_stem_ + std::to_string(request.id));
  }

  void await_start(msg::StartCommand request) {
    const std::shared_ptr<Follower> follower = add_follower(request.follow.id);
    follower->early.emplace();
    agent_.finish_requests([this, weak = std::weak_ptr(follower), request = std::move(request)] {
      if (const auto waiting = weak.lock()) start(*waiting, request);
    });
  }

  void start(Follower& follower, const msg::StartCommand& request) {
    using enum msg::ControlCommand::Action;
    const std::vector<msg::ControlCommand> early = *std::exchange(follower.early, std::nullopt);
    for (const msg::ControlCommand& control : early) {
      if (request.adopted_pid != 0 || (control.action != kSignal && control.action != kTerminate))
        continue;
      const int number = control.action == kSignal ? control.number : SIGTERM;
      return end(follower.id, {.status = static_cast<uint8_t>(128 + number)});
    }
    // Fenced, since a request that reaches a replaced agent late must run nothing.
    const Status started = agent_.server().fenced([&] { return launch(follower, request); });
    if (!started) return end(follower.id, failed_command(started.error()));
    for (const msg::ControlCommand& control : early) follower.supervisor->send(control);
  }

  Status launch(Follower& follower, const msg::StartCommand& request) {
    const RelPath& below = request.spec.folder;
    const auto tree = agent_.tree();
    const auto folder = tree ? open_command_folder(**tree, below) : tree.error();
    if (!folder) return folder.error().within("cannot enter the command's folder");

    const CommandRecord record = record_of(request.follow);
    const UniqueFd listener =
        TRY(request.follow.job != 0 ? record_job(record, request, **tree) : record_command(record));
    Result<UniqueFd> socket = spawner_.spawn(folder->get(), listener.get());
    if (!socket) return socket.error();
    follower.supervisor->open(std::move(*socket));
    follower.supervisor->send(msg::Supervise{
        record.stem(), request, (*tree)->root_path() + (below.is_root() ? "" : "/" + below.str())});
    follower.supervisor->send(request.follow);
    return {};
  }

  // Returns the supervisor's listener. On a full disk the command runs without one, and so ends
  // with this agent.
  Result<UniqueFd> record_command(const CommandRecord& record) {
    Result<UniqueFd> listener = record.listen();
    if (listener || listener.code() == EADDRINUSE) return listener;
    // A later agent must not conclude from the missing record that the command never started.
    agent_.server().journal().forget_connections();
    return UniqueFd();
  }

  Result<UniqueFd> record_job(const CommandRecord& record, const msg::StartCommand& request,
                              const PinnedTree& tree) {
    remove_old_command_records(folder_);
    if (record.exists()) return Error{EEXIST, "the job's id is in use; try again"};
    if (std::ranges::count_if(CommandRecord::list(folder_, job_prefix()),
                              &CommandRecord::is_supervised) >= std::ptrdiff_t{kMaxRunningJobs})
      return Error{EBUSY,
                   std::to_string(kMaxRunningJobs) +
                       " jobs are running, which is the limit; end one with `hermitfs kill`"};
    const CommandSpec& spec = request.spec;
    Result<UniqueFd> listener = record.listen();
    const JobInfo job{request.follow.job, spec.argv, spec.folder, spec.terminal.has_value()};
    const Status recorded = listener ? record.begin_job(job, tree.root_id()) : listener.error();
    if (recorded) return listener;
    record.remove();
    return recorded.error().within("the sandbox cannot keep a record of the job");
  }

  void follow(const msg::FollowCommand& request) {
    const std::shared_ptr<Follower> follower = add_follower(request.id);
    // Fenced, so that a replaced agent cannot take the command away from its successor.
    const Status followed = agent_.server().fenced([&] { return connect(*follower, request); });
    if (followed.code() == ESRCH)
      end(request.id, explain_missing(request));
    else if (!followed)
      end(request.id, failed_command(followed.error().within("cannot follow the command")));
  }

  // ESRCH if there is no trace of the command.
  Status connect(Follower& follower, const msg::FollowCommand& request) {
    const CommandRecord record = record_of(request);
    Result<UniqueFd> socket = record.connect();
    const bool replays = socket.code() == ESRCH && record.exists();
    if (replays) socket = spawner_.spawn(-1, -1);
    if (!socket) return socket.error();
    follower.supervisor->open(std::move(*socket));
    if (replays) follower.supervisor->send(msg::Supervise{record.stem()});
    follower.supervisor->send(request);
    return {};
  }

  // A missing record proves that the command never started, unless records may have been lost.
  msg::CommandEnded explain_missing(const msg::FollowCommand& request) {
    using enum msg::CommandEnded::Outcome;
    if (request.unconfirmed_start != 0 &&
        agent_.server().journal().remembers(request.unconfirmed_start))
      return {.outcome = kNeverArrived};
    return {.outcome = kLost,
            .problem =
                "the command is lost, and may have run in part: the sandbox has no record of it, "
                "as after a restart or with a full disk. It is not run again"};
  }

  static void control(Follower& follower, msg::ControlCommand request) {
    if (follower.early)
      follower.early->push_back(std::move(request));
    else
      follower.supervisor->send(request);
  }

  void relay(uint64_t id, const Frame& frame) {
    if (frame.method == msg::CommandOutput::kMethod ||
        frame.method == msg::CommandProgress::kMethod)
      agent_.server().emit_encoded(frame.method, std::string(frame.payload));
    else if (frame.method == msg::CommandEnded::kMethod)
      end(id, decode<msg::CommandEnded>(frame.payload).value_or(lost_command()));
  }

  // The barrier at a command's end. It holds even if no agent ran at that moment, since a new
  // connection starts with nothing cached.
  void end(uint64_t id, msg::CommandEnded ended) {
    const std::shared_ptr<Follower> follower = find(id);
    if (!follower || std::exchange(follower->ended, true)) return;
    ended.id = id;
    agent_.report_changes([this, weak = std::weak_ptr(follower), ended = std::move(ended)] {
      if (!weak.expired()) agent_.server().emit(ended);
    });
  }

  // Jobs that ended in an earlier workspace at this path are left out.
  Result<std::vector<JobInfo>> list_jobs() const {
    const FileId root = TRY(agent_.tree())->root_id();
    std::vector<JobInfo> jobs;
    for (const CommandRecord& record : CommandRecord::list(folder_, job_prefix())) {
      // Asked first, since a supervisor writes the end before it leaves.
      const bool supervised = record.is_supervised();
      CommandRecord::Content content = record.load();
      if (!content.job || (!supervised && content.root != root)) continue;
      JobInfo& job = jobs.emplace_back(std::move(*content.job));
      job.state = supervised ? JobInfo::State::kRunning : JobInfo::State::kLost;
      if (!content.end) continue;
      job.state = JobInfo::State::kExited;
      job.status = content.end->status;
      job.ended_ns = content.ended_ns;
    }
    std::ranges::sort(jobs, {}, &JobInfo::started_ns);
    return jobs;
  }

  // A frozen connection stays open for a minute, which must count against a command's grace.
  void send_host_alive() {
    if (agent_.server().host_silence() <= kHostAlivePeriod + 1s)
      for (const auto& [id, follower] : followers_) follower->supervisor->send(msg::HostAlive{});
    agent_.loop().after(kHostAlivePeriod, [this] { send_host_alive(); });
  }

  Agent& agent_;
  const std::string folder_;
  std::string command_stem_;  // of this daemon's commands that are not jobs
  SupervisorSpawner spawner_;
  std::map<uint64_t, std::shared_ptr<Follower>> followers_;
};

}  // namespace

std::unique_ptr<Service> make_command_service(Agent& agent) {
  return std::make_unique<CommandService>(agent);
}

}  // namespace hermitfs
