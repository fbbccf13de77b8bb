// A private folder of the host, seen as /sandbox inside bubblewrap.

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <algorithm>
#include <filesystem>

#include "backends/backend.h"
#include "backends/local_session.h"
#include "backends/setting_checks.h"
#include "base/digest.h"
#include "base/io.h"
#include "base/mutex.h"
#include "base/xdg.h"
#include "transport/bootstrap.h"
#include "transport/cli_output.h"
#include "transport/shell_handshake.h"
#include "tree/tree_walk.h"
#include "wire/init_messages.h"

namespace hermitfs {
namespace {

using Words = std::vector<std::string>;

struct LocalSettings {
  Setting<bool> net;
};

constexpr const char* kLocalAgentPath = "/run/hermitfs-agent";

// A path in the sandbox, and the name that the host keeps it under.
struct LocalFolder {
  const char* inside;
  const char* host_name;
};
// Only these are writable, and they last from one mount to the next.
constexpr std::array<LocalFolder, 5> kLocalFolders{{{"/sandbox", "workspace"},
                                                    {"/agent", "agent"},
                                                    {"/home/user", "home"},
                                                    {"/tmp", "tmp"},
                                                    {"/run/hermitfs", "run"}}};

// What programs need from /etc. The rest stays out, since it may hold credentials.
constexpr std::array kHarmlessEtc{
    "alternatives", "ca-certificates", "ld.so.cache",     "ld.so.conf",    "ld.so.conf.d",
    "localtime",    "nsswitch.conf",   "os-release",      "pki/tls/certs", "protocols",
    "services",     "ssl/certs",       "ssl/openssl.cnf", "terminfo"};

void add_words(Words& words, std::initializer_list<std::string> more) {
  words.insert(words.end(), more);
}

void share_system_folders(Words& argv) {
  for (const char* folder : {"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"}) {
    std::error_code not_a_link;
    const std::filesystem::path target = std::filesystem::read_symlink(folder, not_a_link);
    if (not_a_link)
      add_words(argv, {"--ro-bind-try", folder, folder});
    else
      add_words(argv, {"--symlink", target, folder});
  }
  for (const std::string name : kHarmlessEtc)
    add_words(argv, {"--ro-bind-try", "/etc/" + name, "/etc/" + name});
}

// /usr is shared with the sandbox, and some systems keep homes under it.
Status hide_private_folders(Words& argv) {
  for (const std::string& folder :
       {TRY(state_home_path()), TRY(cache_home_path()), TRY(home_folder())}) {
    std::error_code missing;
    const std::string real = std::filesystem::canonical(folder, missing);
    if (real.starts_with("/usr/")) add_words(argv, {"--tmpfs", real});
  }
  return {};
}

// The root is a fresh tmpfs each time: bubblewrap would follow links that the sandbox planted in a
// lasting one. The child has a session of its own already, so no terminal is within its reach.
Result<Program> bwrap_program(const Words& mounts, const Words& command, bool net) {
  const std::optional<std::string> bwrap = find_program("bwrap");
  if (!bwrap)
    return Error{ENOENT,
                 "the local backend needs bubblewrap (bwrap), and never runs without it; install "
                 "the bubblewrap package"};
  Words argv{*bwrap,       "--unshare-all", "--unshare-user", "--as-pid-1",
             "--cap-drop", "ALL",           "--hostname",     "sandbox"};
  share_system_folders(argv);
  TRY(hide_private_folders(argv));
  add_words(argv, {"--proc", "/proc", "--dev", "/dev"});
  if (net)
    add_words(argv, {"--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"});
  argv.insert(argv.end(), mounts.begin(), mounts.end());
  add_words(argv, {"--remount-ro", "/", "--"});
  argv.insert(argv.end(), command.begin(), command.end());
  // bubblewrap's own process stays in the sandbox, where its environment can be read.
  const Environment environment{"PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
                                "HOME=/home/user", "USER=user", "LANG=C.UTF-8"};
  return Program{.argv = argv, .environment = environment, .folder = "/"};
}

Error confinement_failure(const std::string& words) {
  return {EPERM, fmt::format("bubblewrap could not start the sandbox ({}). It needs unprivileged "
                             "user namespaces; hermitfs never runs a local sandbox unconfined",
                             words)};
}

Result<std::string> native_agent() {
  const std::vector<AgentBinary> agents = TRY(find_agent_binaries());
  utsname system{};
  ::uname(&system);
  const auto agent = std::ranges::find(agents, system.machine, &AgentBinary::cpu);
  if (agent == agents.end()) return no_agent_for(system.machine, agents);
  return agent->path;
}

// The sandbox gets its own passwd, group and hosts, since the host's reveal its users and network.
Status add_private_etc(const std::string& top, Words& mounts) {
  const std::array<std::pair<std::string, std::string>, 3> files{{
      {"passwd", fmt::format("user:x:{}:{}::/home/user:/bin/sh\n", ::getuid(), ::getgid())},
      {"group", fmt::format("user:x:{}:\n", ::getgid())},
      {"hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n"},
  }};
  for (const auto& [name, text] : files) {
    const std::string path = fmt::format("{}/{}", top, name);
    const UniqueFd file =
        TRY(own_fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), path));
    TRY(write_all(file.get(), text));
    add_words(mounts, {"--ro-bind", path, "/etc/" + name});
  }
  return {};
}

// Makes whatever of the sandbox's own is missing, and returns the arguments that mount it all.
Result<Words> make_sandbox_mounts(const std::string& top) {
  TRY(make_private_folder(top));
  Words mounts{"--ro-bind", TRY(native_agent()), kLocalAgentPath, "--chdir", "/"};
  for (const LocalFolder& place : kLocalFolders) {
    const std::string path = fmt::format("{}/{}", top, place.host_name);
    if (::mkdir(path.c_str(), 0755) != 0 && errno != EEXIST) return os_error(path);
    add_words(mounts, {"--bind", path, place.inside});
  }
  TRY(add_private_etc(top, mounts));
  return mounts;
}

// A mount joins a running sandbox only if it is the one that it would start: with the same
// network, the same build of the agent, and folders that were not replaced since.
Result<std::string> sandbox_key(const std::string& top, bool net) {
  struct stat file {};
  const std::string agent = TRY(native_agent());
  TRY(check_call(::stat(agent.c_str(), &file), agent));
  std::string facts = fmt::format("{} {} {}", net, file.st_ino, file.st_mtime);
  for (const LocalFolder& place : kLocalFolders) {
    const std::string path = fmt::format("{}/{}", top, place.host_name);
    TRY(check_call(::stat(path.c_str(), &file), path));
    facts += fmt::format(" {}:{}", file.st_dev, file.st_ino);
  }
  return Digest::of(facts).hex();
}

class LocalBackend final : public Backend {
 public:
  using Backend::Backend;

  Result<std::string> check() override {
    TRY(native_agent());
    const ProgramResult trial = TRY(run_program(TRY(bwrap_program({}, {"true"}, false))));
    if (trial.status != 0) return confinement_failure(one_line(trial.err));
    return std::string("bubblewrap can confine a program");
  }

  Result<std::string> version() override { return program_version("bwrap"); }

  Status provision(const LockedRecord& locked, const Notify& /*notify*/) override {
    locked.record.owned = true;
    return {};
  }

  Result<MachineState> lookup(const SandboxRecord& record) override {
    const std::string folder = TRY(host_folder());
    if (path_exists(folder)) return MachineState::kRunning;
    if (errno != ENOENT) return os_error(folder);
    return Error{kMachineGone, fmt::format("the folder of {} was deleted", record.source)};
  }

  Status remove(const LockedRecord& /*reservation*/) override {
    const std::string top = TRY(top_folder());
    TRY(LocalSession::end_all(top));
    return remove_tree(top);
  }

  Status keep_for_jobs() override {
    const std::shared_ptr<LocalSession> current = session();
    return current ? current->keep_for_jobs() : Error{ENOTCONN, "the sandbox is not running"};
  }

  std::string agent_folder(const std::string& /*home*/) const override { return "/agent"; }
  Result<std::string> host_folder() const override { return TRY(top_folder()) + "/workspace"; }

 private:
  Result<std::string> top_folder() const {
    return TRY(state_home_path()) + "/local/" + *settings().name;
  }

  std::shared_ptr<LocalSession> session() {
    const Lock lock(mutex_);
    return session_;
  }

  Result<std::shared_ptr<LocalSession>> open_session(const Deadline& deadline) {
    const std::string top = TRY(top_folder());
    const bool net = *settings().section<LocalSettings>().net;
    const Words mounts = TRY(make_sandbox_mounts(top));
    const std::string key = TRY(sandbox_key(top, net));
    std::shared_ptr<LocalSession> current = session();
    if (current && current->serves(key)) return current;
    const Program program =
        TRY(bwrap_program(mounts, {kLocalAgentPath, kInitFlag, "/run/hermitfs"}, net));
    auto opened = LocalSession::open(top, key, program, deadline);
    if (opened.code() == kShellClosed) return confinement_failure(opened.error().message);
    if (!opened) return opened.error();
    const Lock lock(mutex_);
    return session_ = std::move(*opened);
  }

  Result<std::unique_ptr<Channel>> dial(const SandboxRecord& /*record*/,
                                        const Attempt& attempt) override {
    const std::shared_ptr<LocalSession> running = TRY(open_session({attempt.stop}));
    std::unique_ptr<Channel> channel = TRY(running->start_agent());
    TRY(ShellHandshake(*channel, {attempt.stop}).await("agent").within("the agent did not start"));
    return channel;
  }

  void adjust_link(LinkOptions& options) const override { options.compress = false; }

  Mutex mutex_;
  // It outlasts each connection, so that commands outlive their agent.
  std::shared_ptr<LocalSession> session_ GUARDED_BY(mutex_);
};

std::string name_from_path(const std::string& folder) {
  std::string stem = std::filesystem::path(folder).filename().string().substr(0, 40);
  std::ranges::replace_if(stem, std::not_fn(is_name_character), '_');
  stem.erase(0, stem.find_first_not_of(".-"));
  return fmt::format("{}-{}", stem.empty() ? "sandbox" : stem,
                     Digest::of(folder).hex().substr(0, 8));
}

Status resolve_local(Settings& settings) {
  if (!settings.name.given()) settings.name.value = name_from_path(project_folder(settings));
  if (settings.remote_dir->empty()) settings.remote_dir.value = "/sandbox";
  TRY(check_sandbox_name(settings.name));
  return require_below(settings.remote_dir, {"/sandbox"});
}

}  // namespace

BackendDescriptor describe_local() {
  return {
      .scheme = "local",
      .source_syntax = "local://NAME",
      .traits = {.attachable = false},
      .options = {{"net", "", &LocalSettings::net, Option::Persistence::kConnection,
                   "Give the sandbox the host's network"}},
      .resolve = resolve_local,
      .create = make_backend<LocalBackend>,
  };
}

}  // namespace hermitfs
