#include <fmt/core.h>

#include <filesystem>

#include "base/text.h"
#include "commands.h"
#include "console.h"
#include "daemon/git_requests.h"
#include "daemon/mount_client.h"
#include "wire/control_messages.h"

namespace hermitfs {
namespace {

constexpr const char* kAcceptDeletesHelp = "Let through deletions that were held";

template <class Request>
Result<int> ask_for_sync(const MountClient& client, const Request& request) {
  Console console;
  const ctl::SyncResult synced = TRY(client.call(request, console));
  console.clear_bar();
  fmt::print("{}", synced.output);
  return synced.clean ? 0 : kExitFailure;
}

class SyncCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.folder_operand(folder_);
    arguments.flag("--accept-deletes", request_.accept_deletes, kAcceptDeletesHelp);
  }
  Result<int> run() override { return ask_for_sync(TRY(find_mount(folder_)), request_); }

 private:
  std::string folder_;
  ctl::Sync request_;
};

class UndoCommand final : public Command {
 public:
  void declare(Arguments& arguments) override { arguments.folder_operand(folder_); }
  Result<int> run() override {
    const MountClient client = TRY(find_mount(folder_));
    // A name that is gone counts too: it is most likely the file that the user wants back.
    std::error_code missing;
    if (folder_ != "." && !client.folder.is_root() &&
        !std::filesystem::is_directory(folder_, missing))
      return usage_error(fmt::format(
          "{} is not a folder. Undo takes back a whole step, and no single file; for that, run: "
          "hermitfs undo {}",
          printable(folder_), printable(client.mount.mountpoint)));
    return ask_for_sync(client, ctl::Undo{});
  }

 private:
  std::string folder_;
};

class PullCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.folder_operand(folder_);
    arguments.option("--to", "DEST", to_, "The folder to copy into");
    arguments.flag("--commits", commits_, "Bring the sandbox's commits to the workspace's branch");
    arguments.flag("--dry-run", request_.dry_run, "List the changes, and make none");
    arguments.flag("--accept-deletes", request_.accept_deletes, kAcceptDeletesHelp);
  }

  Result<int> run() override {
    if (commits_ && to_) return usage_error("commits go to the workspace; leave out --to");
    if (commits_)
      return ask_for_sync(
          TRY(find_mount(folder_)),
          ctl::PullCommits{.dry_run = request_.dry_run, .accept_deletes = request_.accept_deletes});
    if (!to_) return usage_error("--to is required");
    destination_ = *to_;
    if (destination_.empty()) return usage_error("--to is empty");
    const MountClient client = TRY(find_mount(folder_));
    request_.destination = TRY(resolve_destination());
    if (folder_contains(request_.destination, client.mount.mountpoint))
      return Error{EINVAL, printable(destination_) + " holds the mount; choose another folder"};
    return ask_for_sync(client, request_);
  }

 private:
  // Its last name need not exist.
  Result<std::string> resolve_destination() const {
    const MountTable mounts = TRY(MountTable::read());
    Result<Location> found = mounts.locate(destination_);
    if (found.code() == ENOENT) {
      std::filesystem::path path(destination_);
      if (!path.has_filename()) path = path.parent_path();
      found = mounts.locate(path.has_parent_path() ? path.parent_path() : ".");
      if (found) found->path = found->path / path.filename();
    }
    if (found && found->mount)
      return Error{EINVAL, printable(destination_) + " is in a mount; choose a folder on the host"};
    return TRY(found).path;
  }

  std::string folder_;
  std::string destination_;
  std::optional<std::string> to_;
  bool commits_ = false;
  ctl::Pull request_;
};

}  // namespace

std::unique_ptr<Command> make_sync_command() { return std::make_unique<SyncCommand>(); }
std::unique_ptr<Command> make_pull_command() { return std::make_unique<PullCommand>(); }
std::unique_ptr<Command> make_undo_command() { return std::make_unique<UndoCommand>(); }

}  // namespace hermitfs
