#include <fcntl.h>

#include <atomic>
#include <set>

#include "agent/git_refs.h"
#include "agent/services.h"
#include "agent/stage.h"
#include "base/interrupt.h"
#include "base/process.h"
#include "base/text.h"
#include "base/worker.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr auto kRefsPollInterval = 2s;
constexpr auto kGitScriptTimeout = 1h;
constexpr const char* kScriptOutput = "stdout";

class GitService final : public Service {
 public:
  explicit GitService(Agent& agent) : agent_(agent) {
    agent.server().handle<msg::ReadGitRefs>([this](const msg::ReadGitRefs& request) {
      GitRefs refs = read_git_refs(agent_.root_path());
      if (request.watch && !reported_) poll_later();
      if (request.watch) reported_ = refs;
      return refs;
    });
    handle_on_worker(&GitService::begin);
    handle_on_worker(&GitService::write);
    handle_on_worker(&GitService::publish);
    handle_on_worker(&GitService::run);
    handle_on_worker(&GitService::read_output);
  }

  ~GitService() override {
    stopping_ = true;
    worker_.post([this] { end_stage(); });
  }

  void report_changes(const std::function<void()>& done) override {
    report_refs();
    done();
  }

 private:
  // After a failure, the stage's later requests fail in the same way.
  template <class Request>
  void handle_on_worker(Result<typename Request::Reply> (GitService::*handler)(const Request&)) {
    agent_.server().handle_later<Request>([this, handler](Request request, auto respond) {
      worker_.post([this, handler, request = std::move(request), respond] {
        if (!stage_ && !std::is_same_v<Request, msg::BeginGitStage>) return respond(ended_);
        const InterruptScope scope([this] { return stopping_.load(); });
        Result<typename Request::Reply> reply = (this->*handler)(request);
        if (!reply) end_stage(reply.error());
        respond(std::move(reply));
      });
    });
  }

  void report_refs() {
    if (!reported_) return;
    GitRefs refs = read_git_refs(agent_.root_path());
    if (refs == *reported_) return;
    reported_ = refs;
    agent_.server().emit(msg::GitRefsChanged{std::move(refs)});
  }

  // For what moves a ref between commands: a job, or the host's git on a remote mount.
  void poll_later() {
    agent_.loop().after(kRefsPollInterval, [this] {
      report_refs();
      poll_later();
    });
  }

  Status begin(const msg::BeginGitStage& request) {
    end_stage();
    const std::string private_folder = agent_.state_folder() + "/git";
    Stage::remove_abandoned(private_folder);
    // A repository is staged in the root, so that one rename publishes it.
    stage_ = TRY(request.for_publishing ? Stage::make_hidden(agent_.root_path())
                                        : Stage::make(private_folder));
    return {};
  }

  Status make_stage_folder(const RelPath& folder) {
    return make_folders(*stage_->tree(), folder, ACCESSPERMS & ~agent_.inherited_umask());
  }

  Status write(const msg::WriteGitFile& request) {
    if (files_.insert(request.path).second) TRY(make_stage_folder(request.path.parent()));
    const UniqueFd file = TRY(stage_->tree()->open_fd(request.path, O_WRONLY | O_CREAT | O_APPEND,
                                                      DEFFILEMODE & ~agent_.inherited_umask()));
    return write_all(file.get(), request.data);
  }

  Status flush_files() {
    for (const RelPath& path : files_) {
      const UniqueFd file = TRY(stage_->tree()->open_fd(path, O_RDONLY));
      TRY(check_call(::fsync(file.get()), printable(path.str())));
    }
    return {};
  }

  Result<bool> publish(const msg::PublishGitStage& /*request*/) {
    for (const char* folder : {"objects/pack", "objects/info", "refs/heads", "refs/tags", "hooks"})
      TRY(make_stage_folder(TRY(RelPath::parse(folder))));
    TRY(stage_->tree()->change({}, {.mode = ACCESSPERMS & ~agent_.inherited_umask()}));
    TRY(flush_files());
    const std::string git_dir = agent_.root_path() + "/.git";
    const Status renamed = agent_.server().fenced([&] {
      return check_call(::rename(stage_->tree()->root_path().c_str(), git_dir.c_str()), ".git");
    });
    end_stage();
    if (renamed.code() == ENOTEMPTY || renamed.code() == EEXIST || renamed.code() == ENOTDIR)
      return false;
    TRY(renamed);
    return true;
  }

  // Git's own lock files keep a script safe against a newer agent's, so it is not fenced.
  Result<msg::GitScriptResult> run(const msg::RunGitScript& request) {
    TRY(flush_files());
    const std::string mask = std::to_string(agent_.inherited_umask() >> 6 & 7) +
                             std::to_string(agent_.inherited_umask() >> 3 & 7) +
                             std::to_string(agent_.inherited_umask() & 7);
    Program shell{.argv = {"/bin/sh", "-ec",
                           "umask " + mask + "; stage=$0; exec >\"$stage/" + kScriptOutput +
                               "\"\n" + request.script,
                           stage_->tree()->root_path()},
                  .folder = agent_.root_path()};
    shell.argv.insert(shell.argv.end(), request.arguments.begin(), request.arguments.end());
    ProgramResult ran = TRY(run_program(shell, {.timeout = kGitScriptTimeout, .keep = 4096}));

    output_ = TRY(stage_->tree()->open_fd(TRY(RelPath::parse(kScriptOutput)), O_RDONLY));
    output_size_ = TRY(stage_->tree()->stat_fd(output_.get())).size;
    msg::GitScriptResult result{ran.status, std::move(ran.err), output_size_};
    result.output = TRY(read_output({}));
    return result;
  }

  Result<std::string> read_output(const msg::ReadGitOutput& request) {
    std::string piece = TRY(read_at(output_.get(), request.offset, kPieceSize));
    if (request.offset + piece.size() >= output_size_) end_stage();
    return piece;
  }

  void end_stage(Error why = {EPROTO, "no stage has begun"}) {
    ended_ = std::move(why);
    output_ = {};
    files_.clear();
    stage_.reset();
  }

  Agent& agent_;
  std::optional<GitRefs> reported_;  // set while the host watches; used on the loop's thread

  // Used on the worker's thread.
  std::unique_ptr<Stage> stage_;
  std::set<RelPath> files_;
  UniqueFd output_;
  uint64_t output_size_ = 0;
  Error ended_{EPROTO, "no stage has begun"};  // the answer while there is no stage

  std::atomic<bool> stopping_ = false;
  Worker worker_;  // last, so that its jobs end first
};

}  // namespace

std::unique_ptr<Service> make_git_service(Agent& agent) {
  return std::make_unique<GitService>(agent);
}

}  // namespace hermitfs
