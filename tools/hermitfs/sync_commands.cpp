#include <fmt/core.h>

#include <filesystem>

#include "base/text.h"
#include "commands.h"
#include "console.h"
#include "daemon/git_requests.h"
#include "daemon/mount_client.h"
#include "daemon/unmounted_history.h"
#include "history_choice.h"
#include "path_arguments.h"
#include "wire/control_messages.h"

namespace hermitfs {
namespace {

constexpr const char* kAcceptDeletesHelp = "Let through deletions that were held";
constexpr const char* kDryRunHelp = "List the changes, and make none";

int print_result(const ctl::SyncResult& result, Console& console) {
  console.clear_bar();
  fmt::print("{}", result.output);
  return result.clean ? 0 : kExitFailure;
}

template <class Request>
Result<int> ask_for_sync(const MountClient& client, const Request& request) {
  Console console;
  const ctl::SyncResult synced = TRY(client.call(request, console));
  return print_result(synced, console);
}

// For a DIR that belongs to no mount. `operation` is a member of UnmountedHistory.
template <class Request, class Operation>
Result<int> run_unmounted(HistoryChoice& choice, const PathArguments& where, Request request,
                          Operation operation) {
  const HistoryLocation location = TRY(choice.choose_for_folder(where.folder()));
  request.paths = TRY(where.paths(location.folder));
  auto history = TRY(UnmountedHistory::open(location.history_folder, choice.is_kept()));
  const HistoryReport report = TRY(((*history).*operation)(request));
  history.reset();
  Console console;
  return print_result(show_report(report, console), console);
}

// A daemon of 0.1.0 would ignore what it does not know of a request, and do more than was asked.
Status check_daemon_has_history(const MountClient& client) {
  Console console;
  TRY(client.call(ctl::FindHistory{}, console));
  return {};
}

class SyncCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.folder_operand(folder_);
    arguments.flag("--accept-deletes", request_.accept_deletes, kAcceptDeletesHelp);
    arguments.flag("--discard-refused", request_.discard_refused,
                   "With write-behind, give up the changes that the sandbox has refused");
  }
  Result<int> run() override { return ask_for_sync(TRY(find_mount(folder_)), request_); }

 private:
  std::string folder_;
  ctl::Sync request_;
};

class UndoCommand final : public Command {
 public:
  explicit UndoCommand(bool redo) : request_{.redo = redo} {}

  void declare(Arguments& arguments) override {
    arguments.flag("--dry-run", request_.dry_run, kDryRunHelp);
    if (request_.redo) return where_.declare_folder(arguments);
    arguments.option("--step", "N", step_, "Take back this step, in place of the latest");
    arguments.option("--to", "N", to_, "Take back every step after this one; 0 is the start");
    choice_.declare(arguments);
    where_.declare(arguments,
                   "With PATHs, it takes back only what the latest step to touch each did there.");
  }

  Result<int> run() override {
    if (step_ && to_) return usage_error("give either --step or --to");
    request_.step = TRY(parse_step("--step", step_));
    request_.to = TRY(parse_step("--to", to_));
    TRY(where_.check_folder(request_.redo ? "redo" : "undo"));
    const Result<MountClient> found = choice_.find_mount(where_.folder());
    if (found.code() == ENOENT)
      return run_unmounted(choice_, where_, request_, &UnmountedHistory::undo);
    const MountClient client = TRY(found);
    request_.paths = TRY(where_.paths(client.folder));
    if (encode(request_) != encode(ctl::Undo{})) TRY(check_daemon_has_history(client));
    return ask_for_sync(client, request_);
  }

 private:
  PathArguments where_;
  HistoryChoice choice_;
  std::optional<std::string> step_;
  std::optional<std::string> to_;
  ctl::Undo request_;
};

class PushCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.flag("--dry-run", request_.dry_run, kDryRunHelp);
    arguments.flag("--accept-deletes", request_.accept_deletes, kAcceptDeletesHelp);
    where_.declare(arguments, "With PATHs, it sends only those, even if each side keeps its own.");
  }

  Result<int> run() override {
    const MountClient client = TRY(where_.find_mount("push"));
    request_.paths = TRY(where_.paths(client.folder));
    return ask_for_sync(client, request_);
  }

 private:
  PathArguments where_;
  ctl::Push request_;
};

class PullCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.option("--to", "DEST", to_, "The folder to merge into, in place of the workspace");
    arguments.option("--at", "N", at_, "Bring the files as they were at this step");
    arguments.flag("--dry-run", request_.dry_run, kDryRunHelp);
    arguments.flag("--commits", commits_, "Bring the sandbox's commits to the workspace's branch");
    arguments.flag("--accept-deletes", request_.accept_deletes, kAcceptDeletesHelp);
    choice_.declare(arguments);
    where_.declare(arguments,
                   "With PATHs, it brings only those, even if they are held or each side's own.");
  }

  Result<int> run() override {
    if (commits_ && (to_ || at_))
      return usage_error("commits go to the workspace; leave out --to and --at");
    if (to_ && to_->empty()) return usage_error("--to is empty");
    request_.at = TRY(parse_step("--at", at_));
    TRY(where_.check_folder("pull"));
    const Result<MountClient> found = choice_.find_mount(where_.folder());
    if (to_) request_.destination = TRY(resolve_destination(*to_));
    if (found.code() == ENOENT && !commits_)
      return run_unmounted(choice_, where_, request_, &UnmountedHistory::pull);
    const MountClient client = TRY(found);
    request_.paths = TRY(where_.paths(client.folder));
    if (commits_)
      return ask_for_sync(client, ctl::PullCommits{.accepted = request_.paths,
                                                   .dry_run = request_.dry_run,
                                                   .accept_deletes = request_.accept_deletes});
    if (to_ && folder_contains(request_.destination, client.mount.mountpoint))
      return Error{EINVAL, printable(*to_) + " holds the mount; choose another folder"};
    if (!to_ || at_ || !request_.paths.empty()) TRY(check_daemon_has_history(client));
    return ask_for_sync(client, request_);
  }

 private:
  // Its last name need not exist.
  static Result<std::string> resolve_destination(const std::string& destination) {
    const MountTable mounts = TRY(MountTable::read());
    Result<Location> found = mounts.locate(destination);
    if (found.code() == ENOENT) {
      std::filesystem::path path(destination);
      if (!path.has_filename()) path = path.parent_path();
      found = mounts.locate(path.has_parent_path() ? path.parent_path() : ".");
      if (found) found->path = found->path / path.filename();
    }
    if (found && found->mount)
      return Error{EINVAL, printable(destination) + " is in a mount; choose a folder on the host"};
    return TRY(found).path;
  }

  PathArguments where_;
  std::optional<std::string> to_;
  std::optional<std::string> at_;
  HistoryChoice choice_;
  bool commits_ = false;
  ctl::Pull request_;
};

}  // namespace

std::unique_ptr<Command> make_sync_command() { return std::make_unique<SyncCommand>(); }
std::unique_ptr<Command> make_pull_command() { return std::make_unique<PullCommand>(); }
std::unique_ptr<Command> make_push_command() { return std::make_unique<PushCommand>(); }
std::unique_ptr<Command> make_undo_command() { return std::make_unique<UndoCommand>(false); }
std::unique_ptr<Command> make_redo_command() { return std::make_unique<UndoCommand>(true); }

}  // namespace hermitfs
