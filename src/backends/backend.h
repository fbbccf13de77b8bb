#pragma once

#include <memory>
#include <stop_token>
#include <string>

#include "sandbox/registry.h"
#include "sandbox/sandbox.h"
#include "sandbox/settings.h"
#include "wire/link.h"

namespace hermitfs {

// The provider has confirmed that the machine does not exist. An outage never gives this.
inline constexpr int kMachineGone = ENXIO;

// The machine is not running, but its files may well come back with it.
inline constexpr int kMachineDormant = EAGAIN;

// Whether a lost record could leave something running that costs money.
inline bool rents_machines(BackendKind backend) {
  return backend == BackendKind::kOpenShell || backend == BackendKind::kCrabbox;
}

// Finds or makes a sandbox, and opens byte streams into it. It knows nothing of files. Its waits
// end early in an InterruptScope.
class Backend {
 public:
  static std::unique_ptr<Backend> create(const Settings& settings);
  virtual ~Backend() = default;

  // Whether this host has what the backend needs. It allocates nothing, and describes what it
  // found.
  virtual Result<std::string> check() = 0;

  // Whether it can serve a mount at that path.
  virtual Status admit(const std::string& /*mountpoint*/) { return {}; }
  // Whether the folders that were asked for may be used in a sandbox whose home is `home`.
  virtual Status admit_home(const std::string& /*home*/) { return {}; }
  // Makes the recorded sandbox ready. It stores the record before it creates anything, so that a
  // later call replays the same request. The caller stores it after a success.
  virtual Status provision(const Reservation& reservation, const Notify& notify) = 0;
  // Whether it still exists. It creates nothing.
  virtual Status look(const SandboxRecord& record) = 0;
  // Takes back a request that never got ready, so that another can follow. False if it may still
  // give a usable machine; with `superseded`, one that is only on its way is given up too.
  virtual Result<bool> withdraw(const Reservation& /*reservation*/, bool /*superseded*/) {
    return false;
  }
  // Deletes what `owned` stands for. It succeeds if that is gone already.
  virtual Status remove(const Reservation& reservation) = 0;

  // As look(), and tells whether the sandbox can be reached without waking its machine.
  virtual Result<bool> is_running(const SandboxRecord& record) {
    TRY(look(record));
    return true;
  }

  // For an agent in that sandbox. `holder` is whatever tells this Link from the others that may be
  // open at once. The Link must not outlive this object.
  LinkOptions link_options(const SandboxRecord& record, const std::string& holder);

  // See Sandbox::open_terminal().
  virtual Result<std::unique_ptr<Terminal>> open_terminal(const CommandSpec& /*spec*/) {
    return Error{ENOTSUP, "this backend leaves terminals to the agent"};
  }

 protected:
  struct Attempt {
    std::stop_token stop;
    bool first;  // of its Link, so the user is still there to be asked
  };

  explicit Backend(Settings settings) : settings_(std::move(settings)) {}
  const Settings& settings() const { return settings_; }

 private:
  // Never creates a machine, but may wake one. The Link makes one call at a time.
  virtual Result<std::unique_ptr<Channel>> dial(const SandboxRecord& record,
                                                const Attempt& attempt) = 0;
  virtual void tune(LinkOptions& /*options*/) const {}

  const Settings settings_;
};

// Appends `flag` and `value`, unless that is empty.
void add_flag(std::vector<std::string>& argv, const std::string& flag, const std::string& value);

std::unique_ptr<Backend> make_local_backend(const Settings& settings);
std::unique_ptr<Backend> make_ssh_backend(const Settings& settings);
std::unique_ptr<Backend> make_openshell_backend(const Settings& settings);
std::unique_ptr<Backend> make_crabbox_backend(const Settings& settings);

// The folder on the host that a local sandbox sees as /sandbox.
Result<std::string> local_workspace_folder(const Settings& settings);

}  // namespace hermitfs
