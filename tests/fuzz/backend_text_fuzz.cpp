// The input is tried as a SOURCE, as a provider's output, and as what a sandbox's shell prints.

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/io.h"
#include "base/text.h"
#include "sandbox/settings.h"
#include "transport/cli_output.h"
#include "transport/shell_handshake.h"

namespace hermitfs {
namespace {

class ReplayedChannel final : public Channel {
 public:
  explicit ReplayedChannel(std::string_view bytes) : file_(::memfd_create("shell", 0)) {
    if (!write_at(file_.get(), 0, bytes)) std::abort();
  }
  int read_fd() const override { return file_.get(); }
  int write_fd() const override { return file_.get(); }

 private:
  UniqueFd file_;
};

void require_printable(const std::string& text) {
  if (printable(text) != text) std::abort();
}

// The registry finds a sandbox again by its source's plain spelling.
void try_as_source(const std::string& text) {
  Settings first;
  if (text.starts_with("openclaw://") || !resolve_settings(first, text)) return;
  Settings again;
  if (!resolve_settings(again, first.source()) || again.source() != first.source()) std::abort();
}

}  // namespace
}  // namespace hermitfs

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hermitfs;
  const std::string text(reinterpret_cast<const char*>(data), size);
  try_as_source(text);
  if (const auto span = parse_duration(text);
      span && *parse_duration(format_duration(*span)) != *span)
    std::abort();

  require_printable(one_line(text));
  parse_timestamp(text);
  if (const auto json = json_in_output(text); !json.is_null() && !json.is_structured())
    std::abort();

  ReplayedChannel shell(text);
  if (const auto message = ShellHandshake(shell, {}).await("agent"); !message)
    require_printable(message.error().message);
  return 0;
}
