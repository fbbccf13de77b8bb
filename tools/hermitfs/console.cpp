#include "console.h"

#include <fmt/core.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <ranges>

#include "base/io.h"
#include "base/process.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";
constexpr size_t kBarWidth = 24;

bool stderr_is_terminal() {
  return ::isatty(STDERR_FILENO) && environment_variable("TERM") != "dumb";
}

// There is nowhere left to report a failure to write here.
void write_stderr(std::string_view text) { (void)write_all(STDERR_FILENO, text); }

std::string printable_lines(std::string_view text) {
  std::string lines;
  for (const auto line : std::views::split(text, '\n'))
    lines += printable({line.begin(), line.end()}) + '\n';
  return lines;
}

std::string describe_progress(const ProgressUpdate& progress) {
  const auto amount = [&](uint64_t count) {
    return progress.in_bytes ? format_size(count) : std::to_string(count);
  };
  const std::string label = printable(progress.label);
  if (progress.total == 0) return progress.done ? label + " " + amount(progress.done) : label;
  const double share =
      std::min(1.0, static_cast<double>(progress.done) / static_cast<double>(progress.total));
  return fmt::format("{} [{:<{}}] {:3.0f}% {} of {}", label,
                     std::string(static_cast<size_t>(share * kBarWidth), '#'), kBarWidth,
                     share * 100, amount(progress.done), amount(progress.total));
}

}  // namespace

void print_error(std::string_view message) {
  const bool coloured = stderr_is_terminal() && environment_variable("NO_COLOR").empty();
  write_stderr((coloured ? "\x1b[1;31mhermitfs:\x1b[0m " : "hermitfs: ") +
               printable_lines(message));
}

void log_to_console(bool verbose) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("console"));
  spdlog::set_pattern("hermitfs: %v");
  spdlog::set_level(verbose ? spdlog::level::debug : spdlog::level::warn);
}

bool ask_yes_or_no(std::string_view question) {
  write_stderr(printable(question) + " [y/N] ");
  std::string answer;
  std::getline(std::cin, answer);
  return to_lower(answer) == "y" || to_lower(answer) == "yes";
}

std::string format_size(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.1f} {}", size, kUnits[unit]);
}

void Console::notice(const std::string& text) {
  clear_bar();
  write_stderr("hermitfs: " + printable_lines(text));
}

bool Console::shows_progress() const { return stderr_is_terminal(); }

void Console::progress(const ProgressUpdate& progress) {
  if (!shows_progress()) return;
  // A line that wrapped could not be erased.
  std::string line = describe_progress(progress);
  winsize window{};
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0)
    line.resize(std::min<size_t>(line.size(), window.ws_col - 1));
  write_stderr(std::string(kEraseLine) + line);
  bar_shown_ = true;
}

void Console::clear_bar() {
  if (std::exchange(bar_shown_, false)) write_stderr(kEraseLine);
}

}  // namespace hermitfs
