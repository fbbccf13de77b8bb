#include "daemon/log.h"

#include <fcntl.h>
#include <spdlog/sinks/rotating_file_sink.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxLogSize = 4 << 20;

bool logging_verbosely() { return spdlog::should_log(spdlog::level::debug); }

}  // namespace

Status start_log_file(const std::string& path) {
  spdlog::file_event_handlers handlers;
  handlers.after_open = [](const std::string&, std::FILE* file) { ::fchmod(::fileno(file), 0600); };
  try {
    const auto file = std::make_shared<spdlog::sinks::rotating_file_sink_mt>(path, kMaxLogSize, 1,
                                                                             false, handlers);
    file->set_pattern("%Y-%m-%d %H:%M:%S.%e [%P] %l: %v");
    spdlog::default_logger()->sinks().push_back(file);
  } catch (const spdlog::spdlog_ex& error) {
    return Error{EIO, printable(error.what())};
  }
  if (!logging_verbosely()) spdlog::set_level(spdlog::level::info);
  spdlog::flush_on(spdlog::level::debug);
  return {};
}

void mute_console_log(bool muted) {
  using spdlog::level::level_enum;
  const level_enum usual = logging_verbosely() ? level_enum::debug : level_enum::warn;
  spdlog::default_logger()->sinks().front()->set_level(muted ? level_enum::off : usual);
}

Status redirect_standard_streams(const std::string& log_path) {
  const UniqueFd nothing = TRY(own_fd(::open("/dev/null", O_RDWR | O_CLOEXEC), "/dev/null"));
  const UniqueFd log = TRY(
      own_fd(::open(log_path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600), "the log"));
  mute_console_log(true);
  ::dup2(nothing.get(), STDIN_FILENO);
  ::dup2(nothing.get(), STDOUT_FILENO);
  ::dup2(log.get(), STDERR_FILENO);
  return {};
}

}  // namespace hermitfs
