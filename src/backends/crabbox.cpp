// A Crabbox lease. All that reaches the machine goes through `crabbox exec`, so Crabbox admits each
// connection and no SSH credential ever leaves it.

#include <fmt/format.h>
#include <mntent.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backends/backend.h"
#include "backends/bootstrap.h"
#include "backends/cli_output.h"
#include "backends/crabbox_program.h"
#include "backends/locks.h"
#include "backends/process_channel.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// Crabbox turned the request down as it stands: by its policy, its configuration or its usage.
constexpr int kCrabboxRefused = 2;

struct KnownComplaint {
  std::string_view fragment;
  int code;
  std::string_view meaning;
};

constexpr std::string_view kClaimMoved =
    "the lease's claim has moved to another repository; move it back with Crabbox's --reclaim";
constexpr auto kCrabboxComplaints = std::to_array<KnownComplaint>({
    {"directLeases: deny", EACCES,
     "Crabbox's policy refuses direct leases (directLeases: deny); only its owner can allow them"},
    {"is claimed by repo", EACCES, kClaimMoved},
    {"is bound to another repository", EACCES, kClaimMoved},
    {"has expired", ETIME, "the lease has expired, and its machine is about to be deleted"},
    {"is terminal and cannot be replayed", ETIME, "the lease has ended"},
    {"requires an existing, resource-bound repository claim", ETIME,
     "Crabbox holds no claim on the lease any more"},
    {"remains unresolved", EHOSTUNREACH,
     "the provider cannot be reached, so the lease's fate is unknown; it is kept, so try again "
     "later"},
    {"is bound to another create intent", EEXIST,
     "Crabbox's configuration has changed since the lease was made; change it back, or recreate "
     "the sandbox"},
    {"has entered cleanup", EBUSY, "the lease is being stopped; recreate the sandbox"},
    {"claim changed; retry", EAGAIN, "the lease's claim changed meanwhile; try again"},
    {"entered terminal state", EHOSTDOWN, "the machine does not start"},
    {"timed out waiting", EHOSTDOWN, "the machine did not start in time"},
    {"no provider selected", EINVAL,
     "Crabbox has no provider; give --provider, or name one in its configuration"},
    {"does not support", ENOTSUP, "the provider is unsupported"},
});

// In our own words only, so that it is safe for output that may hold tokens.
std::optional<Error> recognise_complaint(std::string_view output) {
  for (const KnownComplaint& known : kCrabboxComplaints)
    if (output.find(known.fragment) != std::string_view::npos)
      return Error{known.code, std::string(known.meaning)};
  return std::nullopt;
}

Error crabbox_failure(std::string_view call, const Finished& finished) {
  return recognise_complaint(finished.err)
      .value_or(Error{EIO, fmt::format("`crabbox {}` exited with {}: {}", call, finished.status,
                                       one_line(finished.err))});
}

bool lies_in_a_mount(const std::string& path) {
  const std::unique_ptr<FILE, decltype(&::endmntent)> table(::setmntent("/proc/self/mounts", "re"),
                                                            ::endmntent);
  mntent entry{};
  std::array<char, 16384> strings{};
  while (table && ::getmntent_r(table.get(), &entry, strings.data(), strings.size()) != nullptr)
    if (std::string_view(entry.mnt_type) == "fuse.hermitfs" && folder_contains(entry.mnt_dir, path))
      return true;
  return false;
}

struct LeaseFacts {
  bool known = false;  // to Crabbox
  bool released = false;
  bool usable = false;
  std::string state;
  int64_t expires_s = 0;
};

class CrabboxBackend final : public Backend {
 public:
  explicit CrabboxBackend(const Settings& settings) : Backend(settings) {}

  Result<std::string> check() override {
    std::vector<std::string> words{"exec", "--check"};
    add_flag(words, "--provider", *options().provider);
    const Finished answer = TRY(run(words, {.timeout = 10s}));
    if (auto known = recognise_complaint(answer.err); answer.status != 0 && known) return *known;
    const nlohmann::json abilities = json_in_output(answer.out);
    if (answer.status != 0 || !abilities.contains("execution") ||
        !abilities.contains("currentRepoStop"))
      return too_old(answer);
    const std::string provider = printable(text_in(abilities, "provider"));
    if (abilities["execution"] != true || abilities["currentRepoStop"] != true)
      return Error{ENOTSUP,
                   fmt::format("Crabbox's provider '{}' is unsupported: it must offer both "
                               "claim-fenced execution and stop --current-repo, as "
                               "daytona does. Choose another with --provider",
                               provider)};
    return fmt::format("{} supports the provider {}",
                       printable(TRY(find_crabbox(*options().binary))), provider);
  }

  Status admit(const std::string& mountpoint) override {
    return folder_contains(mountpoint, *options().repository) ? inside_a_mount() : Status();
  }

  Status provision(const Reservation& reservation, const Notify& notify) override {
    SandboxRecord& record = reservation.record;
    // A replay would wait behind the other mount's channel, to learn nothing new.
    if (record.state == SandboxRecord::State::kReady && !record.has_expired(wall_time_now()) &&
        !TRY(mountpoints_of(record)).empty())
      return {};
    TRY(check());
    // A lease that was attached stays someone else's, also for a mount without the flag.
    if (*settings().attach_only || (record.state == SandboxRecord::State::kReady && !record.owned))
      return attach(record);

    const bool first_attempt = !std::exchange(record.owned, true);
    TRY(reservation.store());
    if (first_attempt) notify(fmt::format("leasing the machine {} from Crabbox", record.id));
    const Finished warmed = TRY(warm_up(reservation));
    const Result<LeaseFacts> lease = inspect(record.id);
    if (lease && lease->released) return lease_gone(record);
    if (first_attempt && never_allocated(warmed, lease)) TRY(reservation.registry.forget(record));
    if (warmed.status != 0) return warmup_failure(warmed).within(record.source);
    if (!lease) return lease.error();
    if (!lease->usable)
      return Error{EHOSTDOWN, fmt::format("the machine of {} is not ready but '{}'; try again",
                                          record.source, printable(lease->state))};
    record.expires_s = lease->expires_s;
    return {};
  }

  Status look(const SandboxRecord& record) override {
    const LeaseFacts lease = TRY(inspect(record.id));
    if (lease.released) return lease_gone(record);
    if (!lease.known) return Error{ENOENT, "Crabbox does not know the lease " + record.id};
    return {};
  }

  Result<bool> is_running(const SandboxRecord& record) override {
    TRY(look(record));
    return TRY(inspect(record.id)).usable;
  }

  Status remove(const Reservation& reservation) override {
    const SandboxRecord& record = reservation.record;
    Status stopped = stop(reservation);
    if (stopped || look(record).code() == kMachineGone) return {};
    if (record.state != SandboxRecord::State::kRemovingPending) return stopped;

    // A machine may exist that Crabbox has no claim on yet. Only finishing the warmup settles that.
    TRY(check());
    const Finished warmed = TRY(warm_up(reservation));
    const Result<LeaseFacts> lease = inspect(record.id);
    if ((lease && lease->released) || never_allocated(warmed, lease)) return {};
    return stop(reservation);
  }

 private:
  const Settings::Crabbox& options() const { return settings().crabbox; }

  // Crabbox reads its configuration from its current folder, which must never be a sandbox's.
  Error inside_a_mount() const {
    return {EINVAL, fmt::format("Crabbox would run in {}, which is inside a mount; start from "
                                "another folder, or give --workspace or --repository",
                                printable(*options().repository))};
  }

  Result<Program> program(std::vector<std::string> words) const {
    const std::string& repository = *options().repository;
    if (lies_in_a_mount(repository)) return inside_a_mount();
    if (::access(repository.c_str(), X_OK) != 0)
      return Error{ENOENT, fmt::format("Crabbox ties the lease to the folder {}, which cannot be "
                                       "entered; restore it",
                                       printable(repository))};
    words.insert(words.begin(), TRY(find_crabbox(*options().binary)));
    // Go trusts PWD enough to stat it, and ours may lie in the mount.
    Environment environment = current_environment();
    std::erase_if(environment, [](const std::string& entry) { return entry.starts_with("PWD="); });
    environment.push_back("PWD=" + repository);
    return Program{std::move(words), std::move(environment), repository};
  }

  Result<Finished> run(std::vector<std::string> words, const RunOptions& limits) const {
    return run_program(TRY(program(std::move(words))), limits);
  }

  Error too_old(const Finished& answer) const {
    const Result<Finished> version = run({"--version"}, {.timeout = 5s});
    const std::string found = version && version->status == 0 ? one_line(version->out) : "";
    const std::string complaint = one_line(answer.err);
    return {ENOTSUP, fmt::format("this Crabbox (version {}) cannot answer `exec --check`{}; {}",
                                 found.empty() ? "unknown" : found,
                                 complaint.empty() ? "" : fmt::format(" ({})", complaint),
                                 crabbox_upgrade_advice(*options().binary))};
  }

  Result<Finished> warm_up(const Reservation& reservation) const {
    std::vector<std::string> words{"warmup"};
    add_flag(words, "--provider", *options().provider);
    add_flag(words, "--class", *options().machine_class);
    words.insert(words.end(),
                 {"--lease-id", reservation.record.id, "--slug", "hermitfs", "--keep"});
    add_flag(words, "--ttl", *options().ttl);
    add_flag(words, "--idle-timeout", *options().idle_timeout);
    return run(words, {.timeout = 600s, .inherited_lock = reservation.lock});
  }

  static Error warmup_failure(const Finished& warmed) {
    return recognise_complaint(warmed.err)
        .value_or(Error{EIO, fmt::format("`crabbox warmup` exited with {}. Its output may hold "
                                         "tokens, so it is not shown; check the provider and the "
                                         "class, and Crabbox's login",
                                         warmed.status)});
  }

  static bool never_allocated(const Finished& warmed, const Result<LeaseFacts>& lease) {
    return warmed.status == kCrabboxRefused && lease && !lease->known;
  }

  Result<LeaseFacts> inspect(const std::string& id, const std::stop_token& stop = {}) const {
    const Finished answer =
        TRY(run({"inspect", "--id", id, "--json"}, {.timeout = 60s, .stop = stop}));
    if (answer.status == 4 && answer.err.find("not found") != std::string::npos)
      return LeaseFacts{.state = "unknown"};
    if (answer.status != 0) return crabbox_failure("inspect", answer);
    const nlohmann::json lease = json_in_output(answer.out);
    if (text_in(lease, "id") != id)
      return Error{EPROTO, "`crabbox inspect` did not describe the lease " + id};
    const std::string state = text_in(lease, "state");
    const bool ready = lease.contains("ready") && lease["ready"] == true;
    return LeaseFacts{
        .known = true,
        .released = state == "released",
        .usable = ready || state == "started" || state == "running" || state == "ready",
        .state = state,
        .expires_s = parse_timestamp(text_in(lease, "expiresAt")).value_or(0)};
  }

  Status attach(SandboxRecord& record) const {
    const LeaseFacts lease = TRY(inspect(record.id));
    if (lease.released || !lease.known) return lease_gone(record);
    record.expires_s = lease.expires_s;
    return {};
  }

  Status stop(const Reservation& reservation) const {
    const Finished stopped = TRY(run({"stop", "--current-repo", "--id", reservation.record.id},
                                     {.timeout = 300s, .inherited_lock = reservation.lock}));
    if (stopped.status != 0) return crabbox_failure("stop", stopped);
    return {};
  }

  static Error lease_gone(const SandboxRecord& record) {
    return {kMachineGone,
            fmt::format("the lease {} of {} has expired or was stopped, and its machine is deleted",
                        record.id, record.source)};
  }

  Result<std::unique_ptr<Channel>> dial(const SandboxRecord& record,
                                        const Attempt& attempt) override {
    if (gone_) return lease_gone(record);
    auto shell = TRY(open_process_channel(
        TRY(program({"exec", "--id", record.id, "--", "/bin/sh", "-c", kRemoteShell}))));
    const Status started = start_agent(*shell, *settings().remote_dir, {attempt.stop, kWakeTime});
    if (started) return shell;
    if (started.code() != kCarrierEnded) return started.error();

    // exec says the same of an expiry as of an outage. Only inspect tells them apart.
    shell.reset();
    const Result<LeaseFacts> lease = inspect(record.id, attempt.stop);
    gone_ = lease && lease->released;
    if (gone_) return lease_gone(record);
    return recognise_complaint(started.error().message)
        .value_or(Error{EHOSTUNREACH, "`crabbox exec` ended early: " + started.error().message})
        .within(record.source);
  }

  void tune(LinkOptions& link) const override {
    link.linger = *options().linger;
    link.max_open = *options().max_open;
    link.patience = kWakeTime;
  }

  // Crabbox itself waits five minutes for a stopped machine.
  static constexpr Clock::duration kWakeTime = 330s;

  bool gone_ = false;  // spares the provider the Link's retries
};

}  // namespace

std::unique_ptr<Backend> make_crabbox_backend(const Settings& settings) {
  return std::make_unique<CrabboxBackend>(settings);
}

}  // namespace hermitfs
