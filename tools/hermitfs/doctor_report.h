#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace hermitfs {

// What `doctor` found. People paste it into bug reports, so secrets are masked as it is printed.
class DoctorReport {
 public:
  // A failure that is not `needed` shows as "unavailable", and leaves the exit status alone.
  // Returns whether the check passed.
  bool add(std::string_view name, const Result<std::string>& outcome, bool needed = true);

  bool failed() const { return failed_; }
  void print(bool json) const;

 private:
  struct Check {
    std::string name;
    std::string verdict;
    std::string detail;
  };

  std::vector<Check> checks_;
  bool failed_ = false;
};

}  // namespace hermitfs
