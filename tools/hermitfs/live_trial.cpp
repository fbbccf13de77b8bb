// Everything goes through child programs, as a user's work would. A child can also be ended when a
// call on the mount hangs, where this process could not.

#include "live_trial.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/utsname.h>

#include <array>
#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "backends/backend.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "throwaway_sandbox.h"
#include "transport/cli_output.h"

namespace hermitfs {
namespace {

constexpr auto kLiveStepTime = 2min;
// A provider may take five minutes to wake a machine.
constexpr auto kLiveLongStepTime = 6min;
// Several times what a gateway holds unread (4 MiB), and the link's largest window.
constexpr int kBulkMebibytes = 16;

// Comes before each script. They run on the host in the scratch folder, with hermitfs as $0.
constexpr std::string_view kScriptPreamble = R"sh(
remote() { "$0" exec mount -- sh -ec "$1"; }
expect() { [ "$2" = "$3" ] || { echo "$1: got '$2', not '$3'" >&2; exit 1; }; }
)sh";

constexpr std::string_view kFilesScript = R"sh(
expect 'the seed' "$(cat mount/seeded)" seeded
mkdir mount/folder
echo up >mount/folder/draft
mv mount/folder/draft mount/folder/file
ln -s folder/file mount/link
expect 'a file written through the mount' "$(remote 'cat link')" up
remote 'echo down >folder/file; rm link'
expect 'a file written in the sandbox' "$(cat mount/folder/file)" down
rm -r mount/folder
expect 'what is left after deleting' "$(ls mount) $(remote ls | grep -cx 'folder\|link')" \
  "$(remote ls) 0"
)sh";

constexpr std::string_view kExecScript = R"sh(
status=0
echo input | remote 'cat; echo problem >&2; exit 7' >out 2>err || status=$?
expect stderr "$(cat err)" problem
expect 'stdin and stdout' "$(cat out)" input
expect 'the exit status' $status 7
)sh";

constexpr std::string_view kTerminalScript = R"sh(
status=0
"$0" exec mount --pty -- sh -c '[ -t 0 ] && [ -t 1 ] && echo terminal; exit 9' >out || status=$?
expect 'the output' "$(cat out)" "$(printf 'terminal\r')"
expect 'the exit status' $status 9
)sh";

// A shell runs its trap only once its child has ended, so status 42 shows that both got the signal.
constexpr const char* kSignalledCommand =
    "trap 'exit 42' INT TERM; sh -c 'echo ready; exec sleep 600'";

std::string describe_versions(const Settings& settings) {
  utsname host{};
  ::uname(&host);
  const Result<std::string> backend = Backend::create(settings)->version();
  return fmt::format("hermitfs {} on {} {} {}; {}", HERMITFS_VERSION, host.sysname, host.release,
                     host.machine, backend ? *backend : "the backend's version is unknown");
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Waits in short steps, so that an InterruptScope can end it. `done` may wait for one step itself.
Status await_condition(std::string_view what, Clock::duration limit,
                       const std::function<bool()>& done) {
  for (const auto deadline = Clock::now() + limit; !done(); std::this_thread::sleep_for(20ms)) {
    TRY(InterruptScope::check());
    if (Clock::now() > deadline)
      return Error{ETIMEDOUT,
                   fmt::format("{} within {}", what,
                               format_duration(std::chrono::floor<std::chrono::seconds>(limit)))};
  }
  return {};
}

class LiveTrial {
 public:
  explicit LiveTrial(ThrowawaySandbox& sandbox) : sandbox_(sandbox) {}

  void run(ProgressSink& progress_sink, DoctorReport& report) {
    using Check = Result<std::string> (LiveTrial::*)();
    const auto attempt = [&](const char* name, Check check) {
      progress_sink.progress({.label = fmt::format("Trying: {}", name)});
      const Result<std::string> outcome = (this->*check)();
      return report.add(name,
                        InterruptScope::interrupted() ? Error{EINTR, "interrupted"} : outcome);
    };
    if (!attempt("mount", &LiveTrial::mount)) return;
    for (const auto& [name, check] : std::to_array<std::pair<const char*, Check>>({
             {"files", &LiveTrial::files},
             {"bulk", &LiveTrial::bulk},
             {"exec", &LiveTrial::exec},
             {"signals", &LiveTrial::signals},
             {"terminal", &LiveTrial::terminal},
             {"reconnect", &LiveTrial::reconnect},
             {"unmount", &LiveTrial::unmount},
         }))
      if (!attempt(name, check) && InterruptScope::interrupted()) return;
  }

 private:
  // Returns its stdout.
  Result<std::string> script(std::string_view text, Clock::duration limit = kLiveStepTime) const {
    const Program program{
        .argv = {"sh", "-ec", fmt::format("{}{}", kScriptPreamble, text), TRY(own_path())},
        .folder = sandbox_.scratch_folder()};
    ProgramResult finished = TRY(run_program(program, {.timeout = limit}));
    if (finished.status == 0) return std::move(finished.out);
    return Error{EIO, finished.err.empty() ? fmt::format("a step exited with {}", finished.status)
                                           : one_line(finished.err)};
  }

  Result<uint64_t> connections() const {
    const nlohmann::json status = json_in_output(TRY(script(R"("$0" status mount --json)")));
    if (!status.is_object()) return Error{EPROTO, "`hermitfs status` printed no JSON"};
    return status.value(nlohmann::json::json_pointer("/link/connections"), uint64_t{0});
  }

  Result<std::string> mount() {
    const Clock::time_point start = Clock::now();
    TRY(sandbox_.mount());
    const double seconds = seconds_since(start);
    const Result<std::string> system = script("remote 'uname -srm'");
    return fmt::format("made and seeded in {:.1f} s; it runs {}", seconds,
                       system ? one_line(*system) : "an unknown system");
  }

  Result<std::string> files() {
    TRY(script(kFilesScript));
    return std::string("writes, renames, links and deletions show on the other side");
  }

  // What comes down is a copy, which no cache on the host can have.
  Result<std::string> bulk() {
    const auto rate = [this](std::string_view transfer) -> Result<double> {
      const Clock::time_point start = Clock::now();
      TRY(script(transfer, kLiveLongStepTime));
      return kBulkMebibytes / seconds_since(start);
    };
    TRY(script(fmt::format("head -c {} /dev/urandom >sent", kBulkMebibytes << 20)));
    const double up = TRY(rate("cat sent >mount/up"));
    TRY(script("remote 'cat up >down'"));
    const double down = TRY(rate("cat mount/down >received"));
    TRY(script(R"sh(rm mount/up mount/down
                    expect 'what came back' "$(sha256sum <received)" "$(sha256sum <sent)")sh"));
    return fmt::format("{} MiB went up at {:.1f} MiB/s and came back whole at {:.1f} MiB/s",
                       kBulkMebibytes, up, down);
  }

  Result<std::string> exec() {
    TRY(script(kExecScript));
    return std::string("stdin, stdout, stderr and the exit status arrive");
  }

  Result<std::string> signals() {
    if (const Status sent = signal_command(SIGINT); !sent) return sent.error().within("SIGINT");
    if (const Status sent = signal_command(SIGTERM); !sent) return sent.error().within("SIGTERM");
    return std::string("SIGINT and SIGTERM reach a command and its child");
  }

  Status signal_command(int number) const {
    const Pipe output = TRY(Pipe::open());
    const Program program{
        {TRY(own_path()), "exec", sandbox_.mountpoint(), "--", "sh", "-c", kSignalledCommand}};
    Process command = TRY(Process::start(program, {-1, output.write.get(), -1}));
    TRY(await_condition("the command did not start", kLiveStepTime, [&] {
      pollfd ready{output.read.get(), POLLIN, 0};
      return ::poll(&ready, 1, 0) > 0 || command.wait(0s);
    }));
    command.signal(number);
    TRY(await_condition("the command did not end", 30s,
                        [&] { return command.wait(0s).has_value(); }));
    const int status = command.wait(0s).value_or(0);
    if (status == 42) return {};
    return Error{EIO, fmt::format("the command's trap did not run; `exec` exited with {}", status)};
  }

  Result<std::string> terminal() {
    TRY(script(kTerminalScript));
    return std::string("`exec --pty` gives a terminal and the exit status");
  }

  Result<std::string> reconnect() {
    TRY(script("echo before >mount/kept"));
    const uint64_t before = TRY(connections());
    const Clock::time_point start = Clock::now();
    TRY(sandbox_.cut_link());
    // A call may still slip through the old connection, or fail while the new one is being made.
    Result<std::string> read = std::string();
    const Status back = await_condition("the link did not come back", kLiveStepTime, [&] {
      const Result<uint64_t> now = connections();
      read = script(R"sh(expect 'a file' "$(remote 'cat kept')" before)sh", kLiveLongStepTime);
      return read && now && *now > before;
    });
    if (!back) return read ? back.error() : read.error().within(back.error().message);
    return fmt::format("in use again {:.1f} s after the link was cut", seconds_since(start));
  }

  Result<std::string> unmount() {
    TRY(script(R"("$0" unmount mount)"));
    return std::string("it ended cleanly");
  }

  ThrowawaySandbox& sandbox_;
};

}  // namespace

std::string live_trial_question(const Settings& settings) {
  const BackendDescriptor& backend = *settings.backend;
  if (backend.traits.shares_machine())
    return fmt::format("Make a temporary folder on {}, run commands in it and delete it again?",
                       *settings.name);
  return fmt::format("Make a throwaway {} sandbox, run commands in it and remove it again?{}",
                     backend.scheme, backend.traits.costs_money ? " That may cost money." : "");
}

void run_live_trial(const Settings& settings, const std::function<bool()>& interrupted,
                    ProgressSink& progress_sink, DoctorReport& report) {
  report.add("versions", describe_versions(settings));
  ThrowawaySandbox sandbox(settings);
  const std::string source = printable(sandbox.source());
  progress_sink.notice("making the throwaway sandbox " + source);
  {
    const InterruptScope scope(interrupted);
    LiveTrial(sandbox).run(progress_sink, report);
  }
  progress_sink.notice("removing " + source);
  const Status removed =
      sandbox.remove([&](const std::string& text) { progress_sink.notice(text); });
  report.add("removal",
             removed ? Result<std::string>("nothing is left of " + source) : removed.error());
}

}  // namespace hermitfs
