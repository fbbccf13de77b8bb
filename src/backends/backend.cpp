#include "backends/backend.h"

#include <atomic>

#include "base/digest.h"

namespace hermitfs {

std::unique_ptr<Backend> Backend::create(const Settings& settings) {
  switch (*settings.backend) {
    case BackendKind::kSsh:
      return make_ssh_backend(settings);
    case BackendKind::kOpenShell:
      return make_openshell_backend(settings);
    case BackendKind::kCrabbox:
      return make_crabbox_backend(settings);
    default:
      return make_local_backend(settings);
  }
}

void add_flag(std::vector<std::string>& argv, const std::string& flag, const std::string& value) {
  if (value.empty()) return;
  // As a word of its own, such a value might be taken for the next flag.
  if (flag.starts_with("--") && value.starts_with('-'))
    argv.push_back(flag + "=" + value);
  else
    argv.insert(argv.end(), {flag, value});
}

LinkOptions Backend::link_options(const SandboxRecord& record, const std::string& holder) {
  LinkOptions options;
  const auto dialled = std::make_shared<std::atomic_flag>();
  options.dial = [this, record, dialled](std::stop_token stop) {
    auto channel = dial(record, {std::move(stop), !dialled->test_and_set()});
    // With this code, calls fail at once and do not wait for another attempt.
    if (channel.code() == kMachineGone) channel = Error{ESTALE, channel.error().message};
    return channel;
  };
  // The id is random, so two hosts that mount one folder at the same path do not fence each other.
  options.mount_key = Digest::of(record.id + " " + holder).hex();
  options.root = *settings_.remote_dir;
  options.accept_new_root = *settings_.mode == Mode::kMirror;
  tune(options);
  return options;
}

}  // namespace hermitfs
