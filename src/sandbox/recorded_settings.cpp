#include "sandbox/recorded_settings.h"

#include <fmt/format.h>

#include <algorithm>

#include "backends/source.h"
#include "base/crypto.h"
#include "base/digest.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr size_t kLargestPolicy = 16 << 20;

Result<std::string> policy_digest_of(const Settings& settings) {
  if (settings.openshell.policy->empty() || *settings.backend != BackendKind::kOpenShell)
    return std::string();
  const auto policy = read_file(*settings.openshell.policy, kLargestPolicy);
  if (!policy) return policy.error().within("cannot read the policy");
  return Digest::of(*policy).hex();
}

std::string describe_change(std::string_view what, const Settings::List& had,
                            const Settings::List& asked) {
  const auto show = [](const Settings::List& texts) {
    return texts->empty() ? "unset" : printable(fmt::format("{}", fmt::join(*texts, ",")));
  };
  return fmt::format("its {} is {}, not {}", what, show(had), show(asked));
}

// Mirror mode writes to the host, so a mount never gets it from the record alone.
void merge_mode(const Settings& recorded, Settings& settings, std::vector<std::string>& changes) {
  if (*recorded.mode == Mode::kRemote && !settings.mode.given()) {
    if (*settings.mode == Mode::kMirror) settings.mode.set(Mode::kRemote, "the registry");
  } else if (*recorded.mode != *settings.mode) {
    changes.push_back(
        fmt::format("its mode is {}, not {}", name_of(*recorded.mode), name_of(*settings.mode)));
  } else if (*settings.mode == Mode::kMirror && *recorded.workspace != *settings.workspace) {
    changes.push_back(fmt::format("it mirrors {}, not {}", printable(*recorded.workspace),
                                  printable(*settings.workspace)));
  }
}

// A folder that was never served holds no work, so a mount may name another. One that names none
// inherits only a folder that was given, and not one that may be why the first mount failed.
bool may_change_folder(const Settings& asked, const Settings& recorded,
                       const SandboxRecord& record) {
  if (record.root_id != FileId()) return false;
  if (asked.remote_dir.given() || !recorded.remote_dir.given()) return true;
  // An image with another WORKDIR may have no /sandbox.
  return *asked.backend == BackendKind::kOpenShell &&
         (recorded.openshell.from.given() || !check_openshell_folders(recorded, "/sandbox"));
}

}  // namespace

Result<SandboxRecord> new_record(const Settings& settings) {
  SandboxRecord record;
  record.source = settings.source();
  if (*settings.backend != BackendKind::kCrabbox)
    record.id = fmt::format("{}_{}", name_of(*settings.backend), random_hex(6));
  else
    record.id = *settings.attach_only ? *settings.name : "cbx_" + random_hex(6);
  record.options = options_to_record(settings);
  record.policy_digest = TRY(policy_digest_of(settings));
  record.created_s = record.used_s = seconds_of(wall_time_now());
  return record;
}

// Defaults too, so that a replay is the same after an upgrade that changes one.
std::vector<RecordedOption> options_to_record(const Settings& settings) {
  std::vector<RecordedOption> options;
  for (const BackendOption& option : backend_options()) {
    Settings::List setting = option.read(settings);
    if (option.suits(*settings.backend) && !setting->empty())
      options.push_back({option.name, std::move(setting.value), std::move(setting.origin)});
  }
  return options;
}

Result<Settings> recorded_settings(const SandboxRecord& record) {
  Settings settings;
  TRY(apply_source(settings, record.source));
  const auto table = backend_options();
  for (const RecordedOption& stored : record.options) {
    const auto option = std::ranges::find(table, stored.name, &BackendOption::name);
    if (option == table.end()) continue;
    const std::string origin = stored.origin.empty() ? "" : "the registry";
    for (const std::string& text : stored.texts) TRY(option->apply(settings, text, origin));
  }
  if (settings.crabbox.provider->empty()) settings.crabbox.provider.value = record.provider;
  if (*settings.backend == BackendKind::kOpenShell && *settings.remote_dir == kOwnWorkspace &&
      record.was_served())
    settings.remote_dir.value = record.root_path;
  return settings;
}

Result<Settings> settings_to_reach(const SandboxRecord& record, const Settings& asked) {
  Settings settings = TRY(recorded_settings(record));
  for (const BackendOption& option : backend_options())
    if ((option.life == BackendOption::Life::kLasting || option.name.starts_with("ssh-")) &&
        option.read(asked).given())
      option.copy(asked, settings);
  return settings;
}

Result<MergedSettings> merge_with_record(const Settings& asked, const SandboxRecord& record) {
  using enum BackendOption::Life;
  const Settings recorded = TRY(recorded_settings(record));
  MergedSettings merged{asked};
  std::vector<std::string> changes;
  for (const BackendOption& option : backend_options()) {
    const Settings::List had = option.read(recorded);
    const Settings::List wanted = option.read(asked);
    if (option.life == kMount || !option.suits(*asked.backend) || *had == *wanted) continue;
    if (option.name == "remote-dir" && may_change_folder(asked, recorded, record)) continue;
    // How someone else's sandbox was made is not on record, so nothing can clash with it.
    if (wanted.given() && (option.life == kLasting || !record.owned)) continue;
    if (wanted.given() && option.life == kDefining) {
      changes.push_back(describe_change(option.name, had, wanted));
      continue;
    }
    if (wanted.given())
      merged.notices.push_back(
          fmt::format("{} exists already and {}; {} would change that", printable(record.source),
                      describe_change(option.name, had, wanted), recreate_command(record.source)));
    option.copy(recorded, merged.settings);
  }
  merge_mode(recorded, merged.settings, changes);
  if (record.owned && asked.openshell.policy.given() &&
      *asked.openshell.policy == *recorded.openshell.policy &&
      TRY(policy_digest_of(asked)) != record.policy_digest)
    changes.emplace_back("its policy file has changed since");

  if (!changes.empty())
    merged.conflict = fmt::format(
        "{} exists already and {}. Mount it as it is, or else a recreate is needed: {}{}",
        printable(record.source), fmt::join(changes, "; "), recreate_command(record.source),
        record.owned ? "" : " (which leaves its files alone)");
  return merged;
}

std::string recreate_command(const std::string& source, std::string_view flag) {
  const bool plain = std::ranges::all_of(source, [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("@:/._-").find(c) != std::string_view::npos;
  });
  return fmt::format("`hermitfs recreate {}{}{}`", printable(plain ? source : shell_quote(source)),
                     flag.empty() ? "" : " ", flag);
}

std::string advice_to_forget(const std::string& source) {
  return fmt::format("If that never works, {} drops the record and leaves any machine as it is",
                     recreate_command(source, "--forget"));
}

std::string advice_for_unrecorded(const std::string& id) {
  if (id.starts_with("cbx_"))
    return fmt::format(
        "Its Crabbox lease may be running until its TTL ends. Reach it as crabbox://{0} with "
        "--attach-only and its workspace as --repository, and end it with `crabbox stop --id {0}`",
        id);
  if (id.starts_with("openshell_"))
    return "Its OpenShell sandbox may be running: see `openshell sandbox list`. Mount it by its "
           "name, and end it with `openshell sandbox delete`";
  return "Its files are where they were: mount its source again";
}

}  // namespace hermitfs
