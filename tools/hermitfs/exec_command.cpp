#include <cstdlib>

#include "commands.h"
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
    CommandSpec spec{std::move(argv_), TRY(environment())};
    const std::vector<PortPair> ports = TRY(parse_port_pairs(ports_));
    const MountClient mount = TRY(find_mount(folder_));
    spec.folder = mount.folder;
    const std::unique_ptr<ForwardClient> forward = TRY(forward_beside_command(mount, ports));
    return run_exec_client(*TRY(mount.connect()), std::move(spec), terminal_);
  }

  // Any other status could be mistaken for the command's own.
  int failure_status() const override { return kCommandFailed; }
  int usage_status() const override { return kCommandFailed; }

 private:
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
  std::vector<std::string> variables_;
  std::vector<std::string> ports_;
  std::vector<std::string> argv_;
};

}  // namespace

std::unique_ptr<Command> make_exec_command() { return std::make_unique<ExecCommand>(); }

}  // namespace hermitfs
