#include "backends/backend.h"

#include <fmt/format.h>

#include <atomic>
#include <filesystem>

#include "base/digest.h"
#include "base/text.h"
#include "transport/cli_output.h"

namespace hermitfs {

// clang-format off
#define FOR_EACH_BACKEND(DO) \
  DO(local) \
  DO(ssh) \
  DO(openshell) \
  DO(crabbox) \
  DO(command) \
  // in the order of the help
// clang-format on

#define DECLARE_DESCRIPTOR(name) BackendDescriptor describe_##name();
#define LIST_DESCRIPTOR(name) describe_##name(),
FOR_EACH_BACKEND(DECLARE_DESCRIPTOR)

const std::vector<BackendDescriptor>& backend_descriptors() {
  static const std::vector<BackendDescriptor> kAll{FOR_EACH_BACKEND(LIST_DESCRIPTOR)};
  return kAll;
}

const BackendDescriptor& default_backend() { return backend_descriptors().front(); }

std::unique_ptr<Backend> Backend::create(const Settings& settings) {
  return settings.backend->create(settings);
}

std::string Backend::agent_folder(const std::string& home) const {
  auto folder = std::filesystem::path(home) / *settings_.remote_dir;
  return folder.filename() == "workspace" ? folder.replace_filename("agent") : folder += ".agent";
}

LinkOptions Backend::link_options(const SandboxRecord& record, const std::string& purpose) {
  LinkOptions options;
  const auto dialled = std::make_shared<std::atomic_flag>();
  options.dial = [this, record, dialled](std::stop_token stop) {
    auto channel = dial(record, {std::move(stop), !dialled->test_and_set()});
    // With this code, calls fail at once and do not wait for another attempt.
    if (channel.code() == kMachineGone) channel = Error{ESTALE, channel.error().message};
    return channel;
  };
  // The id is random, so two hosts that mount one folder at the same path do not fence each other.
  options.mount_key = Digest::of(record.id + " " + purpose).hex();
  options.root = *settings_.remote_dir;
  options.accept_new_root = *settings_.mode == Mode::kMirror;  // the next sync fills it again
  adjust_link(options);
  return options;
}

FolderProbe::FolderProbe(Backend& backend, const SandboxRecord& record, const std::string& path)
    : link_([&] {
        LinkOptions options = backend.link_options(record, "probe");
        options.root = path;
        options.accept_new_root = true;
        return options;
      }()) {}

Result<std::optional<FileId>> FolderProbe::folder_id() {
  if (!opened_) {
    TRY(link_.open());
    opened_ = true;
    const std::optional<RootInfo> folder = link_.welcome().root;
    return folder ? std::optional(folder->attr.id) : std::nullopt;
  }
  const Result<RootInfo> folder = link_.pin(false);
  if (folder.code() == ENOENT) return std::optional<FileId>();
  if (!folder) return folder.error();
  return std::optional(folder->attr.id);
}

void add_flag(std::vector<std::string>& argv, const std::string& flag, const std::string& value) {
  if (value.empty()) return;
  // As a word of its own, such a value might be taken for the next flag.
  if (flag.starts_with("--") && value.starts_with('-'))
    argv.push_back(flag + "=" + value);
  else
    argv.insert(argv.end(), {flag, value});
}

Program program_in(const std::string& folder, std::vector<std::string> argv) {
  Environment environment = current_environment();
  std::erase_if(environment, [](const std::string& entry) { return entry.starts_with("PWD="); });
  environment.push_back("PWD=" + folder);
  return {std::move(argv), std::move(environment), folder};
}

Result<std::string> program_version(const std::string& program, const char* flag) {
  const ProgramResult answer = TRY(run_program(program_in("/", {program, flag}), {.timeout = 30s}));
  if (answer.status == 0) return one_line(answer.out.empty() ? answer.err : answer.out);
  return Error{ENOEXEC, fmt::format("`{} {}` exited with {}: {}", printable(program), flag,
                                    answer.status, one_line(answer.err))};
}

}  // namespace hermitfs
