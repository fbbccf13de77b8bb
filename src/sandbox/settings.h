#pragma once

// What the user asked for. The usual order is: apply each flag through backend_options(), then
// call resolve_settings() with SOURCE.

#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/result.h"

namespace hermitfs {

enum class BackendKind { kLocal, kSsh, kOpenShell, kCrabbox };
enum class Mode { kRemote, kMirror };

std::string_view name_of(BackendKind backend);
std::string_view name_of(Mode mode);

// As `remote_dir` on OpenShell: the sandbox's own workspace, which its image chooses. It is also
// the home there, which relative paths start from.
inline constexpr const char* kOwnWorkspace = ".";

// A value, and where it came from.
template <class T>
struct Setting {
  T value{};
  std::string origin;  // a flag, a key of some configuration, ...; empty for the default

  bool given() const { return !origin.empty(); }
  void set(T chosen, std::string from) {
    value = std::move(chosen);
    origin = std::move(from);
  }
  // For a source that yields to those applied before it, as a file yields to the flags.
  void suggest(T chosen, std::string from) {
    if (!given()) set(std::move(chosen), std::move(from));
  }
  const T& operator*() const { return value; }
  const T* operator->() const { return &value; }
};

struct Settings {
  using Text = Setting<std::string>;  // empty for unset
  using List = Setting<std::vector<std::string>>;
  using Span = Setting<std::chrono::milliseconds>;

  Setting<BackendKind> backend;
  Text name;             // of a local, OpenShell or Crabbox sandbox
  Text remote_dir;       // the workspace in the sandbox; for ssh it may be relative to the home
  Text workspace;        // on the host
  Text agent_workspace;  // on the host; only ever read
  Setting<Mode> mode;
  Setting<bool> read_only;
  // Someone else made this sandbox: it is never created, seeded or removed. On Crabbox, `name` is
  // then the lease's id.
  Setting<bool> attach_only;
  List environment;  // NAME=VALUE for every `exec`; never stored, and shown by name only
  Span prune_idle{std::chrono::hours(24)};  // zero for never
  Span prune_age{std::chrono::days(7)};     // likewise

  struct Local {
    Setting<bool> net;
  } local;

  struct Ssh {
    Text target;  // [user@]host
    Text port;
    Text command{"ssh"};  // one executable, without arguments
    Text config;          // for -F
    List options;         // KEY=VALUE, each for -o
    List environment;     // names of variables that ssh may see, besides the harmless ones
  } ssh;

  struct OpenShell {
    Text command{"openshell"};
    Text from;
    Text gateway;
    Text gateway_endpoint;
    Text workspace;  // OpenShell's own notion
    Text policy;
    List providers;
    Setting<bool> gpu;
    Setting<bool> auto_providers{true};
    Text agent_dir{"/agent"};
    Span timeout{120s};
  } openshell;

  // Empty texts are left to Crabbox's own configuration.
  struct Crabbox {
    Text binary;
    Text provider;
    Text machine_class;
    Text ttl;
    Text idle_timeout;
    Text repository;  // where Crabbox runs; by default the workspace, or else the current folder
    Span linger{30s};
    Span max_open{std::chrono::minutes(2)};
  } crabbox;

  // SOURCE in its plainest spelling, which names this sandbox in the registry and in messages.
  std::string source() const;
};

// One row of the table behind the flags, `explain` and the registry's records.
struct BackendOption {
  enum class Kind {
    kSwitch,  // --NAME and --no-NAME; its text is "true" or "false"
    kValue,
    kList,  // may be repeated
  };
  // What a later mount of the same sandbox makes of it.
  enum class Life {
    kMount,     // nothing: each mount says its own
    kLasting,   // it keeps the recorded value, unless it gives another
    kCreation,  // it keeps the recorded value, with a notice if it gives another
    kDefining,  // it keeps the recorded value, and is refused if it gives another
  };
  std::string name;  // the flag, without its dashes
  Kind kind;
  std::string placeholder;  // DIR, DURATION, ...
  std::string help;
  std::vector<BackendKind> backends;  // empty for all
  Life life;
  // Checks `text`; a list grows by it. The error names `origin`.
  std::function<Status(Settings&, const std::string& text, const std::string& origin)> apply;
  // The texts that would give the present value, and its origin.
  std::function<Settings::List(const Settings&)> read;
  std::function<void(const Settings& from, Settings& to)> copy;

  bool suits(BackendKind backend) const;
};
std::span<const BackendOption> backend_options();

// One of sshfs's -o options that belong to ssh: port=N, IdentityFile=PATH, ssh_command=PATH, ...
// False if `option` is not of that kind.
Result<bool> apply_ssh_option(Settings& settings, const std::string& option);

// Fills in what SOURCE says and what follows from the rest, makes host paths absolute, and checks
// the whole. An empty `source` is the default, unless `backend` is already given. It changes
// nothing on disk. EINVAL means a mistake in usage.
Status resolve_settings(Settings& settings, const std::string& source);

// Whether the folders of `settings` suit an OpenShell sandbox with that workspace of its own.
Status check_openshell_folders(const Settings& settings, const std::string& own_workspace);

// "90s", "1h30m", "7d"; "0" needs no unit.
Result<std::chrono::milliseconds> parse_duration(const std::string& text);
std::string format_duration(std::chrono::milliseconds duration);

}  // namespace hermitfs
