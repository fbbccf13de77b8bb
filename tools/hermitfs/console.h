#pragma once

// What commands say on stderr. Results go to stdout, with fmt::print.

#include <string>
#include <string_view>

#include "base/progress_sink.h"

namespace hermitfs {

// "hermitfs: `message`". Each line passes printable().
void print_error(std::string_view message);

// Sends spdlog's warnings to stderr, and with `verbose` all else too.
void log_to_console(bool verbose);

// Asks on stderr and reads a line from stdin. Only "y" and "yes" agree.
bool ask_yes_or_no(std::string_view question);

// Such as "1.5 MiB".
std::string format_size(uint64_t bytes);

// Prints notices, and on a terminal a progress bar, which is gone once the object is.
class Console final : public ProgressSink {
 public:
  ~Console() override { clear_bar(); }

  void notice(const std::string& text) override;
  void progress(const ProgressUpdate& progress) override;
  bool shows_progress() const override;
  void clear_bar();

 private:
  bool bar_shown_ = false;
};

}  // namespace hermitfs
