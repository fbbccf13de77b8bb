// A Crabbox lease. All that reaches the machine goes through `crabbox exec`, so Crabbox admits each
// connection and no SSH credential ever leaves it.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "backends/crabbox/cli.h"
#include "backends/setting_checks.h"
#include "base/mount_table.h"
#include "base/text.h"
#include "transport/bootstrap.h"
#include "transport/cli_output.h"
#include "transport/process_channel.h"

namespace hermitfs {
namespace {

// Empty texts are left to Crabbox's own configuration.
struct CrabboxSettings {
  Settings::Text binary;
  Settings::Text provider;
  Settings::Text machine_class;
  Settings::Text ttl;
  Settings::Text idle_timeout;
  Settings::Text repository{"/"};  // where Crabbox runs; resolved to the project's folder
  Settings::Duration linger{30s};
  Settings::Duration max_open{std::chrono::minutes(2)};
};

// Crabbox's exit status when it refuses a request, by its policy, its configuration or its usage.
constexpr int kCrabboxRefused = 2;

struct KnownFailure {
  std::string_view fragment;
  int code;
  std::string_view meaning;
  bool precedes_allocation = false;  // warmup says it before it asks the provider for a machine
};

constexpr std::string_view kClaimMoved =
    "the lease's claim has moved to another repository; move it back with Crabbox's --reclaim";
constexpr auto kCrabboxFailures = std::to_array<KnownFailure>({
    {"directLeases: deny", EACCES,
     "Crabbox's policy refuses direct leases (directLeases: deny); only its owner can allow them",
     true},
    {"requires --daytona-snapshot", EINVAL,
     "Daytona needs a class of machine or a snapshot; give --class small (or standard, or large), "
     "or set daytona.snapshot in Crabbox's configuration",
     true},
    {"has no class profile", EINVAL,
     "the provider has no such class; give --class tiny, small, standard, fast, large or beast",
     true},
    {"requires DAYTONA_", EACCES,
     "Crabbox has no login for Daytona; run `daytona login`, or set DAYTONA_API_KEY", true},
    {"credential context changed", EACCES,
     "the lease was made with another login to the provider; go back to that one"},
    {"create outcome uncertain", EIO,
     "the provider refused the machine or did not answer; check the account's quota, and try "
     "again"},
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

const KnownFailure* find_known_failure(std::string_view output) {
  for (const KnownFailure& known : kCrabboxFailures)
    if (output.find(known.fragment) != std::string_view::npos) return &known;
  return nullptr;
}

// A known failure in our own words only, since Crabbox's output may hold tokens.
Error explain_crabbox(std::string_view output, const Error& otherwise) {
  const KnownFailure* known = find_known_failure(output);
  return known != nullptr ? Error{known->code, std::string(known->meaning)} : otherwise;
}

Error crabbox_failure(std::string_view call, const ProgramResult& result) {
  return explain_crabbox(result.err, {EIO, fmt::format("`crabbox {}` exited with {}: {}", call,
                                                       result.status, one_line(result.err))});
}

struct LeaseStatus {
  bool known = false;  // to Crabbox
  bool released = false;
  bool usable = false;
  std::string state;
  int64_t expires_s = 0;
  bool expiry_is_final = false;

  // Nothing is left that Crabbox could stop.
  bool is_over() const { return released || !known; }
};

// 0 unless the label is a count of seconds, small enough to be added to a time.
int64_t seconds_in_label(const nlohmann::json& lease, const char* label) {
  const std::string text = lease.contains("labels") ? text_in(lease["labels"], label) : "";
  const uint64_t seconds = parse_number(text).value_or(0);
  return seconds <= UINT32_MAX ? static_cast<uint32_t>(seconds) : 0;
}

// `expiresAt` is the earlier of the deletion and the idle deadline, so it serves only as a bound.
LeaseStatus read_lease(const nlohmann::json& lease) {
  const std::string state = text_in(lease, "state");
  const bool ready = lease.contains("ready") && lease["ready"] == true;
  const int64_t created_s = seconds_in_label(lease, "created_at");
  const int64_t ttl_s = seconds_in_label(lease, "ttl_secs");
  const bool labelled = created_s > 0 && ttl_s > 0;
  return {.known = true,
          .released = state == "released",
          .usable = ready || state == "started" || state == "running" || state == "ready",
          .state = state,
          .expires_s = labelled ? created_s + ttl_s
                                : parse_timestamp(text_in(lease, "expiresAt")).value_or(0),
          .expiry_is_final = labelled};
}

void adopt_expiry(SandboxRecord& record, const LeaseStatus& lease) {
  record.expires_s = lease.expires_s;
  record.expiry_is_final = lease.expiry_is_final;
}

class CrabboxBackend final : public Backend {
 public:
  using Backend::Backend;

  Result<std::string> check() override {
    const std::string provider = TRY(check_provider({}));
    return fmt::format("{} supports the provider {}",
                       printable(TRY(find_crabbox(*options().binary))), printable(provider));
  }

  Result<std::string> version() override {
    return "crabbox " + TRY(check_crabbox_version(TRY(find_crabbox(*options().binary))));
  }

  Status check_mountpoint(const std::string& mountpoint) override {
    return folder_contains(mountpoint, *options().repository) ? inside_a_mount() : Status();
  }

  Status provision(const LockedRecord& locked, const Notify& notify) override {
    SandboxRecord& record = locked.record;
    const bool was_ready = record.state == SandboxRecord::State::kReady;
    // If it is mounted elsewhere, a second warmup would only block behind that mount's channel.
    if (was_ready && TRY(locked.registry.is_mounted(record))) {
      if (!record.expiry_is_final) TRY(refresh_expiry(record));
      if (!record.is_past_deletion(wall_time_now())) return {};
    }
    record.provider = TRY(check_provider(record));
    // A lease that was attached stays someone else's, also for a mount without the flag.
    if (*settings().attach_only || (was_ready && !record.owned)) return attach(record);
    if (!was_ready) return lease_machine(locked, notify);

    // Inspect it first: warming up a lease that Crabbox has forgotten makes an empty machine.
    TRY(refresh_expiry(record));
    const ProgramResult warmed = TRY(warm_up(locked));
    if (warmed.status == 0) return {};
    if (const auto found = lookup(record); found.code() == kMachineGone) return found.error();
    return warmup_failure(warmed).within(record.source);
  }

  Result<MachineState> lookup(const SandboxRecord& record) override {
    return TRY(find_lease(record)).usable ? MachineState::kRunning : MachineState::kStopped;
  }

  // Crabbox writes its claim before it asks the provider, so no claim means no machine.
  Result<bool> cancel_creation(const LockedRecord& locked, bool /*superseded*/) override {
    return TRY(inspect(locked.record)).is_over();
  }

  Status remove(const LockedRecord& locked) override {
    const SandboxRecord& record = locked.record;
    const auto is_over = [&] {
      const Result<LeaseStatus> lease = inspect(record);
      return lease && lease->is_over();
    };
    Status stopped = stop(locked);
    if (stopped || is_over()) return {};
    if (record.state != SandboxRecord::State::kRemovingPending) return stopped;

    // A machine may exist that Crabbox has no claim on yet. Only finishing the warmup settles that.
    TRY(check_provider(record));
    TRY(warm_up(locked));
    return is_over() ? Status() : stop(locked);
  }

 private:
  const CrabboxSettings& options() const { return settings().section<CrabboxSettings>(); }

  // Every call names the provider, since Crabbox cannot infer it for a lease without a claim.
  std::vector<std::string> with_provider(std::vector<std::string> words,
                                         const SandboxRecord& record) const {
    add_flag(words, "--provider", record.provider.empty() ? *options().provider : record.provider);
    return words;
  }

  // Returns the provider's name.
  Result<std::string> check_provider(const SandboxRecord& record) const {
    const ProgramResult answer =
        TRY(run(with_provider({"exec", "--check"}, record), {.timeout = 10s}));
    if (answer.status != 0 && find_known_failure(answer.err))
      return crabbox_failure("exec", answer);
    const nlohmann::json abilities = json_in_output(answer.out);
    if (answer.status != 0 || !abilities.contains("execution") ||
        !abilities.contains("currentRepoStop"))
      return too_old(answer);
    std::string provider = text_in(abilities, "provider");
    if (abilities["execution"] != true || abilities["currentRepoStop"] != true)
      return Error{ENOTSUP,
                   fmt::format("Crabbox's provider '{}' is unsupported: it must offer both "
                               "claim-fenced execution and stop --current-repo, as "
                               "daytona does. Choose another with --provider",
                               printable(provider))};
    return provider;
  }

  Status lease_machine(const LockedRecord& locked, const Notify& notify) const {
    SandboxRecord& record = locked.record;
    const bool first_attempt = !std::exchange(record.owned, true);
    TRY(locked.store());
    if (first_attempt) notify(fmt::format("leasing the machine {} from Crabbox", record.id));
    const ProgramResult warmed = TRY(warm_up(locked));
    const Result<LeaseStatus> lease = inspect(record);
    if (lease && lease->released) return lease_gone(record);
    if (warmed.status != 0) {
      Error failure = warmup_failure(warmed).within(record.source);
      if (first_attempt && never_allocated(warmed, lease))
        TRY(locked.registry.forget(record));
      else if (!lease)  // Crabbox never resolves a request that the provider has turned down
        failure.message += ". " + advice_to_forget(record.source);
      return failure;
    }
    if (!lease) return lease.error();
    if (!lease->usable)
      return Error{EHOSTDOWN, fmt::format("the machine of {} is not ready but '{}'; try again",
                                          record.source, printable(lease->state))};
    adopt_expiry(record, *lease);
    return {};
  }

  // Crabbox reads its configuration from its current folder, which must never be a sandbox's.
  Error inside_a_mount() const {
    return {EINVAL, fmt::format("Crabbox would run in {}, which is inside a mount; start from "
                                "another folder, or give --workspace or --repository",
                                printable(*options().repository))};
  }

  Result<Program> program(std::vector<std::string> words) const {
    const std::string& repository = *options().repository;
    if (TRY(MountTable::read()).is_in_hermitfs(repository)) return inside_a_mount();
    if (::access(repository.c_str(), X_OK) != 0)
      return Error{ENOENT, fmt::format("Crabbox ties the lease to the folder {}, which cannot be "
                                       "entered; restore it",
                                       printable(repository))};
    words.insert(words.begin(), TRY(find_crabbox(*options().binary)));
    return program_in(repository, std::move(words));
  }

  Result<ProgramResult> run(std::vector<std::string> words, const RunOptions& limits) const {
    return run_program(TRY(program(std::move(words))), limits);
  }

  Error too_old(const ProgramResult& answer) const {
    const Result<ProgramResult> version = run({"--version"}, {.timeout = 5s});
    const std::string found = version && version->status == 0 ? one_line(version->out) : "";
    const std::string error_text = one_line(answer.err);
    return {ENOTSUP, fmt::format("this Crabbox (version {}) cannot answer `exec --check`{}; {}",
                                 found.empty() ? "unknown" : found,
                                 error_text.empty() ? "" : fmt::format(" ({})", error_text),
                                 crabbox_upgrade_advice(*options().binary))};
  }

  Result<ProgramResult> warm_up(const LockedRecord& locked) const {
    std::vector<std::string> words = with_provider({"warmup"}, locked.record);
    add_flag(words, "--class", *options().machine_class);
    words.insert(words.end(), {"--lease-id", locked.record.id, "--slug", "hermitfs", "--keep"});
    add_flag(words, "--ttl", *options().ttl);
    add_flag(words, "--idle-timeout", *options().idle_timeout);
    return run(words, {.timeout = 600s, .inherited_lock = locked.lock_fd});
  }

  static Error warmup_failure(const ProgramResult& warmed) {
    return explain_crabbox(
        warmed.err, {EIO, fmt::format("`crabbox warmup` exited with {}. Its output may hold "
                                      "tokens, so it is not shown; check the provider and the "
                                      "class, and Crabbox's login",
                                      warmed.status)});
  }

  // For a warmup that failed.
  static bool never_allocated(const ProgramResult& warmed, const Result<LeaseStatus>& lease) {
    if (lease && lease->known) return false;
    const KnownFailure* known = find_known_failure(warmed.err);
    return (known != nullptr && known->precedes_allocation) ||
           (warmed.status == kCrabboxRefused && lease);
  }

  Result<LeaseStatus> inspect(const SandboxRecord& record, const std::stop_token& stop = {}) const {
    const ProgramResult answer =
        TRY(run(with_provider({"inspect", "--id", record.id, "--json"}, record),
                {.timeout = 60s, .stop = stop}));
    if (answer.status == 4 && answer.err.find("not found") != std::string::npos)
      return LeaseStatus{.state = "unknown"};
    if (answer.status != 0) return crabbox_failure("inspect", answer).within(record.source);
    const nlohmann::json lease = json_in_output(answer.out);
    if (text_in(lease, "id") != record.id)
      return Error{EPROTO, "`crabbox inspect` did not describe the lease " + record.id};
    return read_lease(lease);
  }

  // A lease that Crabbox does not know may be alive under another login, until its time is up.
  Result<LeaseStatus> find_lease(const SandboxRecord& record) const {
    LeaseStatus lease = TRY(inspect(record));
    if (!lease.is_over()) return lease;
    if (lease.released || record.is_past_deletion(wall_time_now())) return lease_gone(record);
    return Error{
        ENOENT,
        fmt::format("Crabbox does not know the lease {} of {}. If it was made with another "
                    "login, go back to that; if it is gone, run {}",
                    record.id, record.source, recreate_command(record.source, "--discard"))};
  }

  Status refresh_expiry(SandboxRecord& record) const {
    adopt_expiry(record, TRY(find_lease(record)));
    return {};
  }

  Status attach(SandboxRecord& record) const {
    const LeaseStatus lease = TRY(inspect(record));
    if (lease.is_over()) return lease_gone(record);
    adopt_expiry(record, lease);
    return {};
  }

  Status stop(const LockedRecord& locked) const {
    const SandboxRecord& record = locked.record;
    const ProgramResult stopped =
        TRY(run(with_provider({"stop", "--current-repo", "--id", record.id}, record),
                {.timeout = 300s, .inherited_lock = locked.lock_fd}));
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
    std::vector<std::string> words = with_provider({"exec", "--id", record.id}, record);
    words.insert(words.end(), {"--", "/bin/sh", "-c", kRemoteShell});
    auto shell = TRY(open_process_channel(TRY(program(std::move(words)))));
    const Status started = start_agent(*shell, *settings().remote_dir, {attempt.stop, kWakeTime});
    if (started) return shell;
    if (started.code() != kShellClosed) return started.error();

    // exec says the same of an expiry as of an outage. Only inspect tells them apart.
    shell.reset();
    const Result<LeaseStatus> lease = inspect(record, attempt.stop);
    gone_ = lease && lease->released;
    if (gone_) return lease_gone(record);
    return explain_crabbox(started.error().message,
                           {EHOSTUNREACH, "`crabbox exec` ended early: " + started.error().message})
        .within(record.source);
  }

  void adjust_link(LinkOptions& link) const override {
    link.linger = *options().linger;
    link.max_open = *options().max_open;
    link.connect_timeout = kWakeTime;
  }

  // Crabbox itself waits five minutes for a stopped machine.
  static constexpr Clock::duration kWakeTime = 330s;

  bool gone_ = false;  // so that the Link's retries do not call the provider
};

Status resolve_crabbox(Settings& settings) {
  CrabboxSettings& crabbox = settings.section<CrabboxSettings>();
  TRY(check_sandbox_name(settings.name));
  if (*settings.attach_only && !matches_regex(*settings.name, "cbx_[a-f0-9]{12}"))
    return invalid_setting(settings.name, "is not a lease's id, which --attach-only needs");
  for (const Settings::Text* span : {&crabbox.ttl, &crabbox.idle_timeout})
    if (span->given() && !matches_regex(**span, "0*[1-9][0-9]*(ms|s|m|h)"))
      return invalid_setting(*span, "is not a number above 0 followed by ms, s, m or h");
  make_program_absolute(crabbox.binary.value);
  if (!crabbox.repository.given()) crabbox.repository.value = project_folder(settings);
  make_canonical(crabbox.repository.value);
  if (settings.remote_dir->empty()) settings.remote_dir.value = "hermitfs/workspace";
  normalize_remote_path(settings.remote_dir.value);
  return {};
}

void restore_crabbox(Settings& settings, const SandboxRecord& record) {
  Settings::Text& provider = settings.section<CrabboxSettings>().provider;
  if (provider->empty()) provider.value = record.provider;
}

Result<std::string> fix_crabbox(const Settings& settings, const InstallRequest& request) {
  return ensure_crabbox(*settings.section<CrabboxSettings>().binary, request);
}

}  // namespace

BackendDescriptor describe_crabbox() {
  using enum Option::Persistence;
  using Own = CrabboxSettings;
  return {
      .scheme = "crabbox",
      .source_syntax = "crabbox://NAME",
      .traits = {.costs_money = true},
      .options = {{"binary", "PROGRAM", &Own::binary, kSticky,
                   "The Crabbox CLI (a sibling build, the one in PATH, or doctor --fix's)"},
                  {"provider", "NAME", &Own::provider, kFixed, "The Crabbox provider"},
                  {"class", "CLASS", &Own::machine_class, kCreation, "The class of machine"},
                  {"ttl", "DURATION", &Own::ttl, kCreation,
                   "When the machine is deleted, counted from its creation"},
                  {"idle-timeout", "DURATION", &Own::idle_timeout, kCreation,
                   "When an unused machine is stopped"},
                  {"repository", "DIR", &Own::repository, kCreation,
                   "The folder that claims the lease (the workspace, or else the current folder)"},
                  {"linger", "DURATION", &Own::linger, kPerMount,
                   "Close the channel after this long unused (30s; 0 for never)"},
                  {"max-open", "DURATION", &Own::max_open, kPerMount,
                   "Leave a gap in a busy channel this often (2m; 0 for never)"}},
      .resolve = resolve_crabbox,
      .create = make_backend<CrabboxBackend>,
      .advice_without_record =
          "Its Crabbox lease may be running until its TTL ends. Reach it as crabbox://{0} with "
          "--attach-only and its workspace as --repository, and end it with `crabbox stop --id "
          "{0}`",
      .lease_id_prefix = "cbx_",
      .restore = restore_crabbox,
      .installable = "Crabbox",
      .install = fix_crabbox,
  };
}

}  // namespace hermitfs
