#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/fields.h"

namespace hermitfs {
namespace ctl {

struct Progress {
  static constexpr std::string_view kName = "progress";

  std::string label;  // "Seeding"
  uint64_t done = 0;
  uint64_t total = 0;  // 0 if unknown
  bool in_bytes = true;
  HERMITFS_FIELDS(label, done, total, in_bytes)
  bool operator==(const Progress&) const = default;
};

}  // namespace ctl

// Whoever waits for a piece of work, and is told how it goes.
class ProgressSink {
 public:
  virtual ~ProgressSink() = default;

  // A sentence for stderr.
  virtual void notice(const std::string& text) = 0;
  virtual void progress(const ctl::Progress& progress) = 0;
};

}  // namespace hermitfs
