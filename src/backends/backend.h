#pragma once

// A backend finds or makes a sandbox, and starts the agent in it. It knows nothing of files.
//
// To add one, write a file that defines `BackendDescriptor describe_NAME()`, and put NAME into the
// list in backend.cpp. SOURCE, the flags, the help, the completions, `explain` and `doctor` all
// follow from the descriptor.

#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "backends/record.h"
#include "base/https.h"
#include "base/process.h"
#include "exec/terminal.h"
#include "wire/link.h"

namespace hermitfs {

// The provider has confirmed that the machine does not exist. An outage never gives this.
inline constexpr int kMachineGone = ENXIO;

// The machine is not running, but its files may well come back with it.
inline constexpr int kMachineDormant = EAGAIN;

// Takes a printable sentence for the user.
using Notify = std::function<void(const std::string&)>;

// The operations on one sandbox. Their waits end early in an InterruptScope.
class Backend {
 public:
  static std::unique_ptr<Backend> create(const Settings& settings);
  explicit Backend(Settings settings) : settings_(std::move(settings)) {}
  virtual ~Backend() = default;
  const Settings& settings() const { return settings_; }

  // For `doctor`: whether this host has what the backend needs, and what was found. It allocates
  // nothing. Without a SOURCE, the settings are defaults that were never resolved.
  virtual Result<std::string> check() = 0;
  // For `doctor --live`: the name and version of the backend's program.
  virtual Result<std::string> version() = 0;

  virtual Status check_mountpoint(const std::string& /*mountpoint*/) { return {}; }
  // Makes the recorded sandbox ready. It stores the record before it creates anything, so that a
  // later call replays the same request. The caller stores it after a success.
  virtual Status provision(const LockedRecord& locked, const Notify& notify) = 0;
  // kMachineGone if the sandbox no longer exists. It creates nothing and wakes no machine.
  enum class MachineState { kRunning, kStopped };
  virtual Result<MachineState> lookup(const SandboxRecord& record) = 0;
  // Cancels a creation that never got ready, so that another can follow. False if it may still give
  // a usable machine. With `superseded`, one that is only slow is cancelled too.
  virtual Result<bool> cancel_creation(const LockedRecord& /*locked*/, bool /*superseded*/) {
    return false;
  }
  // Deletes what `SandboxRecord::owned` stands for. It succeeds if that is gone already.
  virtual Status remove(const LockedRecord& locked) = 0;

  // Takes the sandbox's home, which only its agent can tell. It fails if the folders in the
  // settings are not allowed in a sandbox with that home.
  virtual Status set_home(const std::string& /*home*/) { return {}; }
  // The way out if the sandbox is likely to deny making the remote folder; else empty.
  virtual std::string denied_folder_advice(const std::string& /*home*/) const { return {}; }
  // Where the agent workspace goes. By default that is beside the workspace.
  virtual std::string agent_folder(const std::string& home) const;
  // The folder behind the sandbox's workspace, if that is on this machine; else empty.
  virtual Result<std::string> host_folder() const { return std::string(); }

  // For an agent in that sandbox. `purpose` tells this Link from others that may be open at once.
  // The Link must not outlive this object.
  LinkOptions link_options(const SandboxRecord& record, const std::string& purpose);

  // Before a job is started, for a sandbox that would otherwise end with its mounts.
  virtual Status keep_for_jobs() { return {}; }

  // Only with BackendTraits::provides_terminals. It uses the Link's present connection.
  virtual Result<std::unique_ptr<Terminal>> open_terminal(const CommandSpec& /*spec*/) {
    return Error{ENOTSUP, "this backend leaves terminals to the agent"};
  }

 protected:
  struct Attempt {
    std::stop_token stop;
    bool first;  // of its Link, so the user is still there to be asked
  };

 private:
  // Never creates a machine, but may wake one. The Link makes one call at a time.
  virtual Result<std::unique_ptr<Channel>> dial(const SandboxRecord& record,
                                                const Attempt& attempt) = 0;
  virtual void adjust_link(LinkOptions& /*options*/) const {}

  const Settings settings_;
};

struct BackendTraits {
  // What hermitfs makes when it is missing, and so what `recreate` and `prune` may delete.
  enum class Owns { kMachine, kFolder, kNothing };
  Owns owns = Owns::kMachine;
  bool costs_money = false;         // a lost record could leave a machine running
  bool attachable = true;           // someone else can have made the sandbox: --attach-only
  bool names_host = false;          // Settings::name is an address, not a name of the user's choice
  bool may_prompt = false;          // the first connection may ask for a passphrase
  bool provides_terminals = false;  // the agent may not make any, so open_terminal() does

  // Other people's folders lie beside the workspace, and a missing one may be a typing mistake.
  bool shares_machine() const { return owns != Owns::kMachine; }
};

// For `doctor --fix`. What is absent is that of the release which the backend pins.
struct InstallRequest {
  std::optional<std::string> url;
  std::optional<std::string> sha256;
  DownloadProgress progress;
};

struct BackendDescriptor {
  std::string_view scheme;
  std::string_view source_syntax;  // for the help
  BackendTraits traits;
  std::vector<Option> options;
  // Checks the settings, fills in the defaults that depend on others, and makes paths absolute.
  Status (*resolve)(Settings&);
  std::unique_ptr<Backend> (*create)(const Settings&);

  // The rest is optional.

  // How to reach and end a sandbox whose record is lost. {0} stands for its id.
  std::string_view advice_without_record;
  // Where a record's id is also the id of a lease, what that starts with. --attach-only then takes
  // the id as NAME.
  std::string_view lease_id_prefix;
  // For a SOURCE other than SCHEME://NAME. The first returns false for another backend's.
  Result<bool> (*parse_source)(Settings&, const std::string& source) = nullptr;
  std::string (*format_source)(const Settings&) = nullptr;
  // Takes a -o KEY=VALUE that is not the name of an option. False if it does not know KEY.
  Result<bool> (*apply_mount_option)(Settings&, const std::string& option) = nullptr;
  // Adds what the record knows to the settings that were read from it.
  void (*restore)(Settings&, const SandboxRecord&) = nullptr;
  // The program that `doctor --fix` can download, and the call that does so if there is need. It
  // returns what it did.
  std::string_view installable;
  Result<std::string> (*install)(const Settings&, const InstallRequest&) = nullptr;
};

// The first is the default.
const std::vector<BackendDescriptor>& backend_descriptors();

// For BackendDescriptor::create.
template <class Implementation>
std::unique_ptr<Backend> make_backend(const Settings& settings) {
  return std::make_unique<Implementation>(settings);
}

// Tells which folder, if any, is at one path in a sandbox. It has a connection of its own, made at
// the first call, and must not outlive the backend.
class FolderProbe {
 public:
  FolderProbe(Backend& backend, const SandboxRecord& record, const std::string& path);

  Result<std::optional<FileId>> folder_id();
  // The sandbox's home, once folder_id() has succeeded.
  std::string home() const { return link_.welcome().home; }

 private:
  Link link_;
  bool opened_ = false;
};

// Appends `flag` and `value`, unless that is empty.
void add_flag(std::vector<std::string>& argv, const std::string& flag, const std::string& value);

// With our environment, but for PWD: Go programs stat it, and ours may lie in the mount.
Program program_in(const std::string& folder, std::vector<std::string> argv);

// What `program flag` prints, on one line.
Result<std::string> program_version(const std::string& program, const char* flag = "--version");

}  // namespace hermitfs
