#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/fields.h"

namespace hermitfs {

struct ProgressUpdate {
  static constexpr std::string_view kName = "progress";  // on the control socket

  std::string label;  // "Seeding"
  uint64_t done = 0;
  uint64_t total = 0;  // 0 if unknown
  bool in_bytes = true;
  HERMITFS_FIELDS(label, done, total, in_bytes)
  bool operator==(const ProgressUpdate&) const = default;
};

// Where a long operation reports to the user who waits for it.
class ProgressSink {
 public:
  virtual ~ProgressSink() = default;

  // A sentence for stderr.
  virtual void notice(const std::string& text) = 0;
  virtual void progress(const ProgressUpdate& update) = 0;
  // If not, work that only serves progress() may be left out.
  virtual bool shows_progress() const { return true; }
};

}  // namespace hermitfs
