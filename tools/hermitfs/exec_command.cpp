#include <fmt/core.h>

#include <cstdlib>

#include "backends/options.h"
#include "commands.h"
#include "console.h"
#include "daemon/mount_client.h"
#include "exec_client.h"
#include "forward_client.h"

namespace hermitfs {
namespace {

class ExecCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.folder_operand(folder_);
    arguments.flag("-t,--pty", terminal_, "Give the command a terminal");
    arguments.flag("-d,--detach", detach_,
                   "Start it as a job, which outlives the mount, and print the job's id");
    arguments.option("--grace", "DURATION", grace_,
                     "End it after this long without a connection (default: as the mount says)");
    arguments.option("-e,--env", "NAME[=VALUE]", variables_,
                     "Set a variable; a bare NAME passes on its value from here");
    arguments.option("--forward", "[LOCAL:]PORT", ports_,
                     "Make a port of the sandbox reachable on localhost while the command runs");
    arguments.trailing_command(
        argv_,
        "The command comes last: hermitfs exec [DIR] -- COMMAND [ARG]...\n"
        "It runs in DIR. The exit status is its own, or 125 if hermitfs fails.");
  }

  Result<int> run() override {
    if (argv_.empty()) return usage_error("a command must follow '--'");
    if (detach_ && grace_) return usage_error("--grace does not apply to a job, which goes on");
    if (detach_ && !ports_.empty())
      return usage_error(
          "--forward lasts only while exec waits; start the job, then run `hermitfs forward`");
    ctl::Exec request{{std::move(argv_), TRY(environment())}};
    request.grace_ms = TRY(grace_ms());
    const std::vector<PortPair> ports = TRY(parse_port_pairs(ports_));
    const MountClient mount = TRY(find_mount(folder_));
    request.spec.folder = mount.folder;
    if (detach_) return detach(mount, std::move(request.spec));
    const std::unique_ptr<ForwardClient> forward = TRY(forward_beside_command(mount, ports));
    return run_exec_client(*TRY(mount.connect()), std::move(request), terminal_);
  }

  // Any other status could be mistaken for the command's own.
  int failure_status() const override { return kCommandFailed; }
  int usage_status() const override { return kCommandFailed; }

 private:
  Result<int> detach(const MountClient& mount, CommandSpec spec) const {
    // A job's terminal takes keys from `attach`. Any other job has no input.
    spec.has_input = terminal_;
    if (terminal_) spec.terminal = own_terminal_size();
    Console console;
    const ctl::DetachResult result = TRY(mount.call(ctl::Detach{std::move(spec)}, console));
    if (result.job != 0) fmt::print("{}\n", format_job_id(result.job));
    return result.status;
  }

  Result<std::optional<uint64_t>> grace_ms() const {
    if (!grace_) return std::nullopt;
    std::chrono::milliseconds grace{};
    if (const Status parsed = parse_value(grace, *grace_); !parsed)
      return usage_error("--grace: " + parsed.error().message);
    return static_cast<uint64_t>(grace.count());
  }

  Result<std::vector<std::string>> environment() const {
    std::vector<std::string> entries;
    if (terminal_) {
      const char* kind = std::getenv("TERM");
      entries.push_back(std::string("TERM=") + (kind && *kind ? kind : "xterm"));
    }
    for (const std::string& variable : variables_) {
      if (variable.empty() || variable.starts_with('='))
        return usage_error("-e needs a variable's name");
      if (variable.find('=') != std::string::npos)
        entries.push_back(variable);
      else if (const char* value = std::getenv(variable.c_str()))
        entries.push_back(variable + "=" + value);
    }
    return entries;
  }

  std::string folder_;
  bool terminal_ = false;
  bool detach_ = false;
  std::optional<std::string> grace_;
  std::vector<std::string> variables_;
  std::vector<std::string> ports_;
  std::vector<std::string> argv_;
};

}  // namespace

std::unique_ptr<Command> make_exec_command() { return std::make_unique<ExecCommand>(); }

}  // namespace hermitfs
