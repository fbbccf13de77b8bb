// An OpenShell sandbox: its CLI for the life cycle, and libssh2 over its proxy for the channel.

#include <fmt/format.h>

#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "backends/backend.h"
#include "backends/bootstrap.h"
#include "backends/cli_output.h"
#include "backends/recorded_settings.h"
#include "backends/ssh_terminal.h"
#include "base/interrupt.h"
#include "base/process.h"
#include "base/text.h"

namespace hermitfs {
namespace {

struct OpenShellFacts {
  std::string id;
  std::string phase;
};

bool mentions(const std::string& text, std::string_view words) {
  return text.find(words) != std::string::npos;
}

// "workspace 'W' not found" has the same code, and must not pass for a missing sandbox.
Error openshell_failure(std::string_view call, const std::string& complaint) {
  if (mentions(complaint, "sandbox not found")) return {kMachineGone, complaint};
  const auto explained = [&](int code, std::string_view meaning) {
    return Error{code, fmt::format("{} ({})", meaning, complaint)};
  };
  if (mentions(complaint, "transport error") || mentions(complaint, "failed to connect"))
    return explained(EHOSTUNREACH,
                     "the OpenShell gateway cannot be reached; try again once it is up");
  if (mentions(complaint, "authentication credentials") ||
      mentions(complaint, "failed to read TLS"))
    return explained(EACCES, "the OpenShell gateway refuses the login; log in to it again");
  if (mentions(complaint, "No active gateway") || mentions(complaint, "Unknown gateway"))
    return explained(ENOENT, "OpenShell has no such gateway; name one with --gateway");
  if (mentions(complaint, "already exists")) return {EEXIST, complaint};
  return explained(EIO, fmt::format("`openshell sandbox {}` failed", call));
}

// Given only an endpoint, the CLI prints a proxy command that cannot find it.
void point_at_endpoint(std::string& proxy_command, const std::string& endpoint) {
  if (!endpoint.empty() && mentions(proxy_command, "ssh-proxy") &&
      !mentions(proxy_command, " --server") && !mentions(proxy_command, " --gateway-endpoint"))
    proxy_command += " --server " + shell_quote(endpoint);
}

// Between two looks at a sandbox that is changing.
class Backoff {
 public:
  Backoff(Clock::duration limit, std::stop_token stop)
      : deadline_(Clock::now() + limit), stop_(std::move(stop)) {}

  // ETIMEDOUT with `complaint` once the limit has passed.
  Status pause(std::string complaint) {
    if (Clock::now() > deadline_) return Error{ETIMEDOUT, std::move(complaint)};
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
  explicit OpenShellBackend(const Settings& settings) : Backend(settings) {}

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

  Status provision(const Reservation& reservation, const Notify& notify) override {
    SandboxRecord& record = reservation.record;
    TRY(check());
    Result<OpenShellFacts> facts = get(record, {});
    if (facts && facts->phase == "Deleting") facts = await_deletion(record);
    if (facts.code() == kMachineGone && record.provider_id.empty() && !*settings().attach_only) {
      notify("creating " + record.source);
      TRY(create(reservation));
      facts = get(record, {});
    }
    if (!facts) return facts.error();
    record.provider_id = facts->id;
    return await_ready(record, *facts, {});
  }

  Result<bool> is_running(const SandboxRecord& record) override {
    return TRY(get(record, {})).phase == "Ready";
  }

  Status look(const SandboxRecord& record) override {
    TRY(get(record, {}));
    return {};
  }

  Status remove(const Reservation& reservation) override {
    Status removed = look(reservation.record);
    if (removed) {
      const auto deleted = call({"delete", *settings().name}, {.inherited_lock = reservation.lock});
      removed = deleted ? await_deletion(reservation.record) : deleted.error();
    }
    return removed.code() == kMachineGone ? Status() : removed;
  }

  // The default policy denies /dev/ptmx.
  Result<std::unique_ptr<Terminal>> open_terminal(const CommandSpec& spec) override {
    std::unique_lock lock(mutex_);
    std::shared_ptr<SshSession> session = session_.lock();
    lock.unlock();
    if (!session) return Error{ECONNRESET, "the connection to the sandbox was lost"};
    return open_ssh_terminal(std::move(session), *settings().remote_dir, spec);
  }

 private:
  const Settings::OpenShell& options() const { return settings().openshell; }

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
    Finished finished = TRY(run_program(program, limits));
    if (finished.status != 0) return openshell_failure(words.front(), one_line(finished.err));
    return std::move(finished.out);
  }

  // A namesake of the recorded sandbox is proof that ours is gone.
  Result<OpenShellFacts> get(const SandboxRecord& record, const std::stop_token& stop) const {
    const auto output = call({"get", *settings().name, "--output", "json"}, {.stop = stop});
    if (output.code() == kMachineGone)
      return Error{kMachineGone, fmt::format("OpenShell has no sandbox {}{}", *settings().name,
                                             record.provider_id.empty() ? "" : " any more")};
    if (!output) return output.error();
    const nlohmann::json sandbox = json_in_output(*output);
    OpenShellFacts facts{text_in(sandbox, "id"), text_in(sandbox, "phase")};
    if (facts.id.empty() || facts.phase.empty())
      return Error{EPROTO, "`openshell sandbox get` printed no id and phase; upgrade OpenShell"};
    if (!record.provider_id.empty() && facts.id != record.provider_id)
      return Error{kMachineGone, record.source + " was deleted, and another has taken its name"};
    return facts;
  }

  Status create(const Reservation& reservation) {
    const std::vector<std::string> words = TRY(creation_words());
    SandboxRecord& record = reservation.record;
    const bool first_attempt = !std::exchange(record.owned, true);
    // The image fills /sandbox, so nothing but this record can tell that a seed is still due.
    record.seeding = *settings().mode == Mode::kRemote && !settings().workspace->empty() &&
                     *settings().remote_dir == "/sandbox";
    record.seeded_from = record.seeding ? *settings().workspace : "";
    TRY(reservation.store());

    const auto created = call(words, {.inherited_lock = reservation.lock}, 300s);
    if (created) return {};
    // A claim that outlived a plain refusal would fall on whoever makes that name next.
    if (first_attempt && created.code() == EIO && get(record, {}).code() == kMachineGone)
      TRY(reservation.registry.forget(record));
    if (created.code() != EEXIST) return created.error();
    if (!first_attempt) return {};
    // Someone else was quicker, so it is theirs.
    record.owned = record.seeding = false;
    record.seeded_from.clear();
    return reservation.store();
  }

  Result<std::vector<std::string>> creation_words() const {
    std::vector<std::string> words{"create", "--name", *settings().name};
    add_flag(words, "--from", *options().from);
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

  Status await_ready(const SandboxRecord& record, OpenShellFacts facts,
                     const std::stop_token& stop) const {
    Backoff backoff(*options().timeout, stop);
    for (bool started = false; facts.phase != "Ready"; facts = TRY(get(record, stop))) {
      if (facts.phase == "Error" || facts.phase == "Completed") return beyond_repair(record, facts);
      if (facts.phase == "Stopped" && !std::exchange(started, true))
        TRY(call({"start", *settings().name}, {.stop = stop}));
      else
        TRY(backoff.pause(fmt::format("{} is still {} after {}; try again, or raise --timeout",
                                      record.source, printable(facts.phase),
                                      format_duration(*options().timeout))));
    }
    return {};
  }

  Error beyond_repair(const SandboxRecord& record, const OpenShellFacts& facts) const {
    return {EHOSTDOWN,
            fmt::format("{} is in phase {}, for good: it failed to start, or its main process "
                        "ended. `openshell sandbox get {}` tells more; {}",
                        record.source, facts.phase, *settings().name,
                        record.owned ? "start over with " + recreate_command(record.source)
                                     : "whoever made it must delete it")};
  }

  // It ends with kMachineGone if all goes well.
  Error await_deletion(const SandboxRecord& record) const {
    Backoff backoff(*options().timeout, {});
    for (;;) {
      TRY(get(record, {}));
      TRY(backoff.pause(fmt::format("OpenShell is still deleting {}", record.source)));
    }
  }

  Result<std::unique_ptr<Channel>> dial(const SandboxRecord& record,
                                        const Attempt& attempt) override {
    auto channel = connect(attempt);
    if (channel.code() != kCarrierEnded) return channel;
    // The proxy says little. The sandbox may be stopped, or its gateway restarting.
    const OpenShellFacts facts = TRY(get(record, attempt.stop));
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
    const Patience patience{stop, attempt.first ? *options().timeout : LinkOptions().silence};
    const std::shared_ptr<SshSession> session = TRY(SshSession::connect(*config_, patience));
    auto shell = TRY(session->open(kRemoteShell));
    TRY(start_agent(*shell, *settings().remote_dir, patience));
    const std::lock_guard lock(mutex_);
    session_ = session;
    return shell;
  }

  // For a stopped sandbox to start.
  void tune(LinkOptions& link) const override {
    link.patience = std::max<Clock::duration>(link.patience, *options().timeout);
  }

  std::optional<SshConfig> config_;
  std::mutex mutex_;  // for session_
  std::weak_ptr<SshSession> session_;
};

}  // namespace

std::unique_ptr<Backend> make_openshell_backend(const Settings& settings) {
  return std::make_unique<OpenShellBackend>(settings);
}

}  // namespace hermitfs
