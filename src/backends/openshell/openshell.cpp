// An OpenShell sandbox: its CLI for the life cycle, and libssh2 over its proxy for the channel.

#include "backends/openshell/openshell.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>
#include <thread>

#include "base/interrupt.h"
#include "base/mutex.h"
#include "base/text.h"
#include "transport/bootstrap.h"
#include "transport/cli_output.h"
#include "transport/ssh_session.h"

namespace hermitfs {
namespace {

// `create`, `start`, `stop` and `resume` wait for as long as they see progress, and give up by
// themselves. No gateway allows an image more than a day.
constexpr Clock::duration kCliTimeLimit = 25h;
// A gateway's default time limit for pulling or building an image.
constexpr Clock::duration kImagePreparation = 30min;

// What OpenShell 0.0.x puts before a bare name.
constexpr std::string_view kCommunityImages = "ghcr.io/nvidia/openshell-community/sandboxes";

struct RestartStep {
  std::string_view phase;
  std::string_view command;
  bool only_if_ours = false;  // it would end someone else's processes, or rerun their job
};

// In the order in which they are tried, once each. All of them keep the files.
constexpr auto kRestartSteps = std::to_array<RestartStep>({
    {"Suspended", "resume"},
    {"Suspended", "stop", true},
    {"Completed", "start"},
    {"Completed", "stop", true},
    {"Error", "start"},  // enough if only the main process failed
    {"Error", "stop"},
    {"Stopped", "start"},
});

struct OpenShellStatus {
  std::string id;
  std::string phase;
};

bool mentions(const std::string& text, std::string_view words) {
  return text.find(words) != std::string::npos;
}

// "workspace 'W' not found" has the same code, and must not pass for a missing sandbox.
Error openshell_failure(std::string_view call, const std::string& error_text) {
  if (mentions(error_text, "sandbox not found")) return {kMachineGone, error_text};
  const auto explained = [&](int code, std::string_view meaning) {
    return Error{code, fmt::format("{} ({})", meaning, error_text)};
  };
  if (mentions(error_text, "transport error") || mentions(error_text, "failed to connect"))
    return explained(EHOSTUNREACH,
                     "the OpenShell gateway cannot be reached; try again once it is up");
  if (mentions(error_text, "authentication credentials") ||
      mentions(error_text, "failed to read TLS"))
    return explained(EACCES, "the OpenShell gateway refuses the login; log in to it again");
  if (mentions(error_text, "No active gateway") || mentions(error_text, "Unknown gateway"))
    return explained(ENOENT, "OpenShell has no such gateway; name one with --gateway");
  if (mentions(error_text, "already exists")) return {EEXIST, error_text};
  return explained(EIO, fmt::format("`openshell sandbox {}` failed", call));
}

// Given only an endpoint, the CLI prints a proxy command that cannot find it.
void point_at_endpoint(std::string& proxy_command, const std::string& endpoint) {
  if (!endpoint.empty() && mentions(proxy_command, "ssh-proxy") &&
      !mentions(proxy_command, " --server") && !mentions(proxy_command, " --gateway-endpoint"))
    proxy_command += " --server " + shell_quote(endpoint);
}

// The growing pause between two polls of a sandbox whose phase is changing.
class RetryWait {
 public:
  RetryWait(Clock::duration limit, std::stop_token stop)
      : deadline_(Clock::now() + limit), stop_(std::move(stop)) {}

  // Fails with `overdue` once the limit has passed.
  Status pause(const Error& overdue) {
    if (Clock::now() > deadline_) return overdue;
    for (const auto end = Clock::now() + step_; Clock::now() < end;
         std::this_thread::sleep_for(20ms))
      TRY(InterruptScope::check(stop_));
    step_ = std::min<Clock::duration>(step_ * 2, 2s);
    return {};
  }

 private:
  const Clock::time_point deadline_;
  const std::stop_token stop_;
  Clock::duration step_ = 100ms;
};

class OpenShellBackend final : public Backend {
 public:
  using Backend::Backend;

  Result<std::string> check() override {
    const auto path = find_program(*options().command);
    if (!path)
      return Error{ENOENT, fmt::format("cannot find the program {}; install OpenShell, or name it "
                                       "with --command",
                                       printable(*options().command))};
    if (!find_program("ssh"))
      return Error{ENOENT,
                   "reading OpenShell's SSH configuration needs ssh; install openssh-client"};
    return printable(*path);
  }

  Result<std::string> version() override { return program_version(*options().command); }

  Status set_home(const std::string& home) override {
    TRY(check_openshell_folders(settings(), home));
    const Lock lock(mutex_);
    root_ = *settings().remote_dir == kOwnWorkspace ? home : *settings().remote_dir;
    return {};
  }

  // The default policy lets a sandbox write only to its own workspace and /tmp.
  std::string denied_folder_advice(const std::string& home) const override {
    if (folder_contains(home, *settings().remote_dir)) return {};
    return fmt::format("The sandbox's own workspace is {}: leave out {} to use it", printable(home),
                       settings().remote_dir.origin);
  }

  std::string agent_folder(const std::string& /*home*/) const override {
    return *options().agent_dir;
  }

  Status provision(const LockedRecord& locked, const Notify& notify) override {
    SandboxRecord& record = locked.record;
    TRY(check());
    Result<OpenShellStatus> facts = get(record, {});
    if (facts && facts->phase == "Deleting") facts = await_deletion(record);
    if (facts.code() == kMachineGone && record.provider_id.empty() && !*settings().attach_only) {
      TRY(create(locked, notify));
      facts = get(record, {});
    }
    if (!facts) return facts.error();
    record.provider_id = facts->id;
    if (facts->phase != "Ready")
      notify(fmt::format("waiting for {}, which is in phase {}", record.source,
                         printable(facts->phase)));
    return await_ready(record, *facts, {});
  }

  Result<MachineState> lookup(const SandboxRecord& record) override {
    return TRY(get(record, {})).phase == "Ready" ? MachineState::kRunning : MachineState::kStopped;
  }

  Result<bool> cancel_creation(const LockedRecord& locked, bool superseded) override {
    const Result<OpenShellStatus> facts = get(locked.record, {});
    if (facts.code() == kMachineGone) return true;
    if (!facts) return facts.error();
    if (facts->phase != "Error" && !(superseded && facts->phase == "Provisioning")) return false;
    TRY(remove(locked));
    return true;
  }

  Status remove(const LockedRecord& locked) override {
    const Error outcome = delete_and_wait(locked);
    return outcome.code == kMachineGone ? Status() : outcome;
  }

  // The default policy denies /dev/ptmx.
  Result<std::unique_ptr<Terminal>> open_terminal(const CommandSpec& spec) override {
    Lock lock(mutex_);
    const std::shared_ptr<SshSession> session = session_.lock();
    const std::string root = root_;
    lock.unlock();
    if (!session) return Error{ECONNRESET, "the connection to the sandbox was lost"};
    return session->open_terminal(root, spec);
  }

 private:
  const OpenShellSettings& options() const { return settings().section<OpenShellSettings>(); }

  // Runs `openshell sandbox WORDS`, and returns its output. The timeout is at least the user's.
  Result<std::string> call(const std::vector<std::string>& words, RunOptions limits,
                           Clock::duration at_least = {}) const {
    Program program{.argv = {*options().command}, .folder = "/"};
    add_flag(program.argv, "--gateway", *options().gateway);
    add_flag(program.argv, "--gateway-endpoint", *options().gateway_endpoint);
    add_flag(program.argv, "--workspace", *options().workspace);
    program.argv.emplace_back("sandbox");
    program.argv.insert(program.argv.end(), words.begin(), words.end());
    limits.timeout = std::max<Clock::duration>(*options().timeout, at_least);
    limits.keep = 4 << 20;  // `get` prints the whole policy
    ProgramResult finished = TRY(run_program(program, limits));
    if (finished.status != 0) return openshell_failure(words.front(), one_line(finished.err));
    return std::move(finished.out);
  }

  // A sandbox of the same name with another id proves that the recorded one is gone.
  Result<OpenShellStatus> get(const SandboxRecord& record, const std::stop_token& stop) const {
    const auto output = call({"get", *settings().name, "--output", "json"}, {.stop = stop});
    if (output.code() == kMachineGone)
      return Error{kMachineGone, fmt::format("OpenShell has no sandbox {}{}", *settings().name,
                                             record.provider_id.empty() ? "" : " any more")};
    if (!output) return output.error();
    const nlohmann::json sandbox = json_in_output(*output);
    OpenShellStatus facts{text_in(sandbox, "id"), text_in(sandbox, "phase")};
    if (facts.id.empty() || facts.phase.empty())
      return Error{EPROTO, "`openshell sandbox get` printed no id and phase; upgrade OpenShell"};
    if (!record.provider_id.empty() && facts.id != record.provider_id)
      return Error{kMachineGone, record.source + " was deleted, and another has taken its name"};
    return facts;
  }

  // Whether the CLI is of the 0.0.x series, which has a catalogue of images and cannot revive.
  Result<bool> is_early_release(const std::stop_token& stop) const {
    const ProgramResult version =
        TRY(run_program({.argv = {*options().command, "--version"}, .folder = "/"},
                        {.timeout = *options().timeout, .stop = stop}));
    return std::regex_search(one_line(version.out), std::regex(R"(openshell 0\.0\.[1-9])"));
  }

  // Empty for the gateway's default.
  Result<std::string> choose_image() const {
    const Settings::Text& from = options().from;
    if (from.given() && from->find_first_of("/:.") != std::string::npos) return *from;
    if (TRY(is_early_release({}))) return from.given() ? *from : "openclaw";
    if (!from.given()) return std::string();
    return Error{EINVAL,
                 fmt::format("{0}: '{1}' names no image since OpenShell 0.1. Write {2}/{1}:latest, "
                             "which it used to stand for, or {1}:latest for an image that you "
                             "built, or leave it out for the gateway's default image",
                             from.origin, printable(*from), kCommunityImages)};
  }

  Status create(const LockedRecord& locked, const Notify& notify) {
    // The default image's workspace is /sandbox, so its folders can be checked before paying.
    if (!options().from.given()) TRY(check_openshell_folders(settings(), "/sandbox"));
    const std::string image = TRY(choose_image());
    const std::vector<std::string> words = TRY(create_arguments(image));
    SandboxRecord& record = locked.record;
    Settings chosen = settings();
    chosen.section<OpenShellSettings>().from.value = image;
    record.options = options_to_record(chosen);
    const bool first_attempt = !std::exchange(record.owned, true);
    // The image fills its workspace, so nothing but this record can tell that a seed is still due.
    record.seeding = *settings().mode == Mode::kRemote && !settings().workspace->empty();
    record.seeded_from = record.seeding ? *settings().workspace : "";
    TRY(locked.store());

    notify("creating " + record.source);
    const auto created = call(words, {.inherited_lock = locked.lock_fd}, kCliTimeLimit);
    if (created) return {};
    if (created.code() == EIO) return failed_creation(locked, created.error());
    if (created.code() != EEXIST) return created.error();
    if (!first_attempt) return {};
    // Someone else created a sandbox of this name first, so it is theirs.
    record.owned = record.seeding = false;
    record.seeded_from.clear();
    return locked.store();
  }

  // A record that owns only a name would own whatever sandbox someone creates under it next. So it
  // is dropped if nothing was created, and tied to the id if something was.
  Error failed_creation(const LockedRecord& locked, const Error& cause) const {
    const Result<OpenShellStatus> facts = get(locked.record, {});
    if (facts.code() == kMachineGone) TRY(locked.registry.forget(locked.record));
    if (!facts) return cause;
    locked.record.provider_id = facts->id;
    TRY(locked.store());
    return {cause.code, fmt::format("{}. Mount it again, with other flags if those were at fault, "
                                    "or remove what is left with {}",
                                    cause.message, recreate_command(locked.record.source))};
  }

  Result<std::vector<std::string>> create_arguments(const std::string& image) const {
    std::vector<std::string> words{"create", "--name", *settings().name};
    add_flag(words, "--from", image);
    add_flag(words, "--policy", *options().policy);
    if (*options().gpu) words.emplace_back("--gpu");
    words.emplace_back(*options().auto_providers ? "--auto-providers" : "--no-auto-providers");
    for (const std::string& provider : *options().providers)
      add_flag(words, "--provider", provider);

    // Where --detach exists the command is the main process, and its exit ruins the sandbox.
    const std::string help = TRY(call({"create", "--help"}, {}));
    if (mentions(help, "--detach"))
      words.insert(words.end(), {"--detach", "--", "sleep", "infinity"});
    else
      words.insert(words.end(), {"--", "true"});
    return words;
  }

  Status await_ready(const SandboxRecord& record, OpenShellStatus facts,
                     const std::stop_token& stop) const {
    const bool may_be_pulling = record.never_ready() && facts.phase == "Provisioning";
    const auto limit =
        std::max<Clock::duration>(*options().timeout, may_be_pulling ? kImagePreparation : 0s);
    std::optional<RetryWait> backoff;
    std::vector<RestartStep> steps(kRestartSteps.begin(), kRestartSteps.end());
    std::erase_if(steps,
                  [&](const RestartStep& step) { return step.only_if_ours && !record.owned; });
    std::string error_text;
    std::string stopped_in;  // the phase in which a `stop` has just succeeded

    for (; facts.phase != "Ready"; facts = TRY(get(record, stop))) {
      // `stop` leaves the phase as it was only where there is nothing left to stop.
      if (facts.phase == stopped_in) return beyond_repair(record, "its container is gone");
      if (const auto step = std::ranges::find(steps, facts.phase, &RestartStep::phase);
          step != steps.end()) {
        const auto done =
            call({std::string(step->command), *settings().name}, {.stop = stop}, kCliTimeLimit);
        if (done.code() == EINTR) return done.error();
        if (!done) error_text = done.error().message;
        stopped_in = done && step->command == "stop" ? facts.phase : "";
        steps.erase(step);
        backoff.reset();
      } else if (std::ranges::count(kRestartSteps, facts.phase, &RestartStep::phase) > 0) {
        return not_restarted(record, facts, error_text, stop);
      } else {
        if (!backoff) backoff.emplace(limit, stop);
        TRY(backoff->pause(
            {kMachineDormant,
             fmt::format("{} is still {} after {}; try again, or raise --timeout", record.source,
                         printable(facts.phase),
                         format_duration(std::chrono::floor<std::chrono::milliseconds>(limit)))}));
      }
    }
    return {};
  }

  Error beyond_repair(const SandboxRecord& record, std::string_view reason) const {
    return {
        EHOSTDOWN,
        fmt::format("{} has ended for good: {}. `openshell sandbox get {}` tells more; {}",
                    record.source, reason, *settings().name,
                    record.owned ? "start over with " + recreate_command(record.source, "--discard")
                                 : "whoever made it must delete it")};
  }

  Error not_restarted(const SandboxRecord& record, const OpenShellStatus& facts,
                      const std::string& error_text, const std::stop_token& stop) const {
    if (facts.phase == "Error" && TRY(is_early_release(stop)))
      return beyond_repair(record, "it is in phase Error, which OpenShell 0.0.x cannot end");
    return {kMachineDormant,
            fmt::format("{} is in phase {} and did not start again{}. OpenShell keeps its files: "
                        "mend the cause that `openshell sandbox get {}` shows, and try again",
                        record.source, facts.phase, error_text.empty() ? "" : ": " + error_text,
                        *settings().name)};
  }

  // These two return kMachineGone if all goes well.
  Error delete_and_wait(const LockedRecord& locked) const {
    TRY(get(locked.record, {}));
    TRY(call({"delete", *settings().name}, {.inherited_lock = locked.lock_fd}));
    return await_deletion(locked.record);
  }

  Error await_deletion(const SandboxRecord& record) const {
    RetryWait backoff(*options().timeout, {});
    for (;;) {
      TRY(get(record, {}));
      TRY(backoff.pause({ETIMEDOUT, "OpenShell is still deleting " + record.source}));
    }
  }

  Result<std::unique_ptr<Channel>> dial(const SandboxRecord& record,
                                        const Attempt& attempt) override {
    auto channel = connect(attempt);
    if (channel.code() != kShellClosed) return channel;
    // The proxy says little. The sandbox may be stopped, or its gateway restarting.
    const OpenShellStatus facts = TRY(get(record, attempt.stop));
    if (facts.phase == "Ready") return openshell_failure("ssh-proxy", channel.error().message);
    TRY(await_ready(record, facts, attempt.stop));
    return connect(attempt);
  }

  Result<std::unique_ptr<Channel>> connect(const Attempt& attempt) {
    const std::stop_token& stop = attempt.stop;
    if (!config_) {
      config_ =
          TRY(read_ssh_config(TRY(call({"ssh-config", *settings().name}, {.stop = stop})), stop));
      point_at_endpoint(config_->proxy_command, *options().gateway_endpoint);
    }
    // Calls are waiting for a reconnect, so it gets no longer than a silent link would.
    const Deadline deadline{stop,
                            attempt.first ? *options().timeout : LinkOptions().silence_timeout};
    const std::shared_ptr<SshSession> session = TRY(SshSession::connect(*config_, deadline));
    auto shell = TRY(session->open(kRemoteShell));
    TRY(start_agent(*shell, *settings().remote_dir, deadline, HomeIs::kAWorkspace));
    const Lock lock(mutex_);
    session_ = session;
    return shell;
  }

  // Calls wait for as long as a stopped sandbox may take to start.
  void adjust_link(LinkOptions& link) const override {
    link.connect_timeout = std::max<Clock::duration>(link.connect_timeout, *options().timeout);
  }

  std::optional<SshConfig> config_;
  Mutex mutex_;
  std::weak_ptr<SshSession> session_ GUARDED_BY(mutex_);
  std::string root_ GUARDED_BY(mutex_);  // absolute
};

}  // namespace

std::unique_ptr<Backend> make_openshell_backend(const Settings& settings) {
  return std::make_unique<OpenShellBackend>(settings);
}

}  // namespace hermitfs
