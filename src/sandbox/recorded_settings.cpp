#include "sandbox/recorded_settings.h"

#include <fmt/format.h>

#include <algorithm>

#include "backends/backend.h"
#include "base/crypto.h"
#include "base/digest.h"
#include "base/io.h"
#include "base/text.h"
#include "policy/verdict.h"
#include "sandbox/settings.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxFixedFileSize = 16 << 20;

// Of the file that a kFixedFile option names; empty if there is none.
Result<std::string> fixed_file_digest(const Settings& settings) {
  for (const Option& option : settings.backend->options) {
    const Settings::List path = option.read(settings);
    if (option.persistence != Option::Persistence::kFixedFile || path->empty()) continue;
    const auto content = read_file(path->front(), kMaxFixedFileSize);
    if (!content) return content.error().within("cannot read the " + option.name);
    return Digest::of(*content).hex();
  }
  return std::string();
}

std::string id_prefix(const BackendDescriptor& backend) {
  if (!backend.lease_id_prefix.empty()) return std::string(backend.lease_id_prefix);
  return fmt::format("{}_", backend.scheme);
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

}  // namespace

Result<SandboxRecord> new_record(const Settings& settings) {
  SandboxRecord record;
  record.source = settings.source();
  const bool named_by_id = *settings.attach_only && !settings.backend->lease_id_prefix.empty();
  record.id = named_by_id ? *settings.name : id_prefix(*settings.backend) + random_hex(6);
  record.options = options_to_record(settings);
  record.policy_digest = TRY(fixed_file_digest(settings));
  record.created_s = record.used_s = seconds_of(wall_time_now());
  return record;
}

Result<Settings> recorded_settings(const SandboxRecord& record) {
  Settings settings;
  TRY(apply_source(settings, record.source));
  const std::vector<Option> options = options_of(*settings.backend);
  for (const RecordedOption& stored : record.options) {
    const auto option = std::ranges::find(options, stored.name, &Option::name);
    if (option == options.end()) continue;
    const std::string origin = stored.origin.empty() ? "" : "the registry";
    for (const std::string& text : stored.texts) TRY(option->apply(settings, text, origin));
  }
  if (settings.backend->restore) settings.backend->restore(settings, record);
  return settings;
}

Result<Settings> settings_to_reach(const SandboxRecord& record, const Settings& asked) {
  using enum Option::Persistence;
  Settings settings = TRY(recorded_settings(record));
  for (const Option& option : options_of(*settings.backend))
    if ((option.persistence == kSticky || option.persistence == kConnection) &&
        option.read(asked).given())
      option.copy(asked, settings);
  return settings;
}

Result<MergedSettings> merge_with_record(const Settings& asked, const SandboxRecord& record,
                                         bool adopts) {
  using enum Option::Persistence;
  const Settings recorded = TRY(recorded_settings(record));
  // A folder that was never served holds no work, so a mount may name another. One that names none
  // inherits the recorded folder only if that was given.
  const bool may_change_folder =
      record.root_id == FileId() && (asked.remote_dir.given() || !recorded.remote_dir.given());
  MergedSettings merged{asked};
  std::vector<std::string> changes;
  for (const Option& option : options_of(*asked.backend)) {
    if (option.persistence < kSticky || (option.name == "remote-dir" && may_change_folder))
      continue;
    const Settings::List had = option.read(recorded);
    const Settings::List wanted = option.read(asked);
    if (!wanted.given()) {
      if (*had != *wanted) option.copy(recorded, merged.settings);
    } else if (option.persistence == kSticky || !record.owned) {
      continue;  // how someone else's sandbox was made is not on record, so nothing can clash
    } else if (*had == *wanted) {
      if (option.persistence == kFixedFile && TRY(fixed_file_digest(asked)) != record.policy_digest)
        changes.push_back(fmt::format("its {} file has changed since", option.name));
    } else if (option.persistence == kCreation) {
      merged.notices.push_back(
          fmt::format("{} exists already and {}; {} would change that", printable(record.source),
                      describe_change(option.name, had, wanted), recreate_command(record.source)));
      option.copy(recorded, merged.settings);
    } else {
      changes.push_back(describe_change(option.name, had, wanted));
    }
  }
  const size_t other_changes = changes.size();
  if (!adopts) merge_mode(recorded, merged.settings, changes);
  if (other_changes == 0 && !changes.empty() && !asked.mode.given() &&
      *recorded.mode == Mode::kMirror && *asked.mode == Mode::kRemote) {
    merged.conflict = fmt::format("{} is a mirror of {}; to mount it, add --mode mirror{}",
                                  printable(record.source), printable(*recorded.workspace),
                                  *asked.workspace == *recorded.workspace
                                      ? ""
                                      : " --workspace " + shell_word(*recorded.workspace));
    return merged;
  }
  const bool may_adopt = other_changes == 0 && *merged.settings.mode == Mode::kMirror;

  if (!changes.empty())
    merged.conflict = fmt::format(
        "{} exists already and {}. Mount it as it is, {}or else a recreate is needed: {}{}",
        printable(record.source), fmt::join(changes, "; "),
        may_adopt ? "give --adopt to mirror the files that it has, " : "",
        recreate_command(record.source), record.owned ? "" : " (which leaves its files alone)");
  return merged;
}

std::string advice_for_unrecorded(const std::string& id) {
  for (const BackendDescriptor& backend : backend_descriptors())
    if (id.starts_with(id_prefix(backend)) && !backend.advice_without_record.empty())
      return fmt::format(fmt::runtime(backend.advice_without_record), id);
  return "Its files are where they were: mount its source again";
}

}  // namespace hermitfs
