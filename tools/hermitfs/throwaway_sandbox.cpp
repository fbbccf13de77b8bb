#include "throwaway_sandbox.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "base/crypto.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/mount_table.h"
#include "base/text.h"
#include "daemon/mountpoint.h"
#include "sandbox/removal.h"
#include "transport/cli_output.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

// The remote folder and the backend's own options. kPerMount ones could keep the trial from cutting
// the link. kCreation ones go along even if not given, since a default may follow the workspace.
std::vector<std::string> inherited_flags(const Settings& settings) {
  using enum Option::Persistence;
  std::vector<std::string> flags;
  if (settings.remote_dir.given()) flags.push_back("--remote-dir=" + *settings.remote_dir);
  for (const Option& option : settings.backend->options) {
    const Settings::List setting = option.read(settings);
    if (option.persistence == kPerMount || (!setting.given() && option.persistence != kCreation))
      continue;
    for (const std::string& text : *setting) {
      if (option.kind == Option::Kind::kSwitch)
        flags.push_back((text == "true" ? "--" : "--no-") + option.name);
      else if (!text.empty())
        flags.push_back(fmt::format("--{}={}", option.name, text));
    }
  }
  return flags;
}

Result<UniqueFd> create_scratch_file(const std::string& path) {
  return own_fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600),
                printable(path));
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const std::filesystem::path& folder : list_folder("/proc")) {
    // "PID (NAME) STATE PARENT ...", where NAME may hold anything.
    const std::string stat = read_file(folder / "stat", 4096).value_or("");
    const auto fields = split_records(stat.substr(stat.rfind(')') + 1), ' ');
    if (fields.size() > 2 && fields[2] == std::to_string(parent))
      children.push_back(static_cast<pid_t>(leading_number(stat)));
  }
  return children;
}

Result<bool> is_mountpoint(const std::string& path) {
  return TRY(MountTable::read()).at(path) != nullptr;
}

}  // namespace

ThrowawaySandbox::ThrowawaySandbox(Settings like) : settings_(std::move(like)) {
  const BackendTraits& traits = settings_.backend->traits;
  const std::string name = "hermitfs-" + random_hex(5);  // some providers take only 19 characters
  if (!traits.names_host) settings_.name.value = name;
  if (traits.shares_machine())
    settings_.remote_dir.set((*settings_.remote_dir == "/tmp" ? "/var/tmp/" : "/tmp/") + name,
                             "--live");
}

Result<Program> ThrowawaySandbox::mount_command() const {
  // Should we be killed outright, `prune` takes the sandbox soon.
  Program program{.argv = {TRY(own_path()), "mount", "--foreground", "--mode=remote",
                           "--workspace=" + scratch_ + "/seed", "--prune-age=1h"},
                  .may_prompt = settings_.backend->traits.may_prompt};
  std::ranges::move(inherited_flags(settings_), std::back_inserter(program.argv));
  program.argv.insert(program.argv.end(), {source(), mountpoint()});
  return program;
}

Status ThrowawaySandbox::mount() {
  std::error_code ignored;
  std::string folder = std::filesystem::temp_directory_path(ignored) / "hermitfs-doctor-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr) return os_error(printable(folder));
  scratch_ = TRY(resolve_mountpoint(folder));
  TRY(make_folders(mountpoint()));
  TRY(make_folders(scratch_ + "/seed"));
  const UniqueFd seeded = TRY(create_scratch_file(scratch_ + "/seed/seeded"));
  TRY(write_all(seeded.get(), "seeded"));

  const UniqueFd messages = TRY(create_scratch_file(scratch_ + "/messages"));
  const Program command = TRY(mount_command());
  daemon_.emplace(TRY(Process::start(command, {-1, -1, messages.get()})));
  return await_mount();
}

// The daemon's own limits bound this wait.
Status ThrowawaySandbox::await_mount() {
  const Program status{{TRY(own_path()), "status", mountpoint()}};
  while (!daemon_->wait(50ms)) {
    TRY(InterruptScope::check());
    if (TRY(is_mountpoint(mountpoint())) && TRY(run_program(status)).status == 0) return {};
  }
  TRY(InterruptScope::check());
  const std::string messages = TRY(read_file(scratch_ + "/messages", 16 << 20));
  constexpr std::string_view kPrefix = "hermitfs: ";
  const size_t last = ("\n" + messages).rfind(fmt::format("\n{}", kPrefix));
  if (last == std::string::npos) return Error{EIO, "`hermitfs mount` ended: " + one_line(messages)};
  return Error{EIO, messages.substr(last + kPrefix.size(),
                                    messages.find('\n', last) - last - kPrefix.size())};
}

Status ThrowawaySandbox::cut_link() const {
  // All descendants, since a wrapper's child would keep the link open without it.
  std::vector<pid_t> programs = children_of(daemon_->pid());
  for (size_t i = 0; i < programs.size(); ++i)
    for (const pid_t child : children_of(programs[i])) programs.push_back(child);
  if (programs.empty()) return Error{ESRCH, "no program carries the link, so it cannot be cut"};
  for (const pid_t program : programs) ::kill(program, SIGTERM);
  return {};
}

Status ThrowawaySandbox::end_mount() {
  daemon_->signal(SIGTERM);
  daemon_->wait(20s);
  daemon_.reset();
  if (!TRY(is_mountpoint(mountpoint()))) return {};
  return detach_mountpoint(mountpoint(), Detach::kLazily);
}

Status ThrowawaySandbox::remove(const Notify& notify) {
  Status removed;
  if (daemon_) {
    TRY(end_mount());
    Registry registry = TRY(Registry::open());
    // A backend that owns nothing would leave the folder, which is the trial's own.
    if (auto record = TRY(registry.find(source()));
        record && settings_.backend->traits.owns == BackendTraits::Owns::kNothing) {
      record->owned = true;
      TRY(registry.store(*record));
    }
    const Result<Removal> removal =
        remove_sandbox(registry, source(), {.discard = true, .notify = notify});
    // The unmount of a lease saves its work, which here is only the trial's.
    for (const SavedWork& work : TRY(registry.saved_work()))
      if (work.source == source()) ::unlink(work.path.c_str());
    if (!removal) removed = removal.error();
  }
  const Status cleaned = scratch_.empty() ? Status() : remove_tree(scratch_);
  return removed ? cleaned : removed;
}

}  // namespace hermitfs
