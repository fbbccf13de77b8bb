#pragma once

#include <vector>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// Signals as a descriptor to poll. They stay blocked for good, also in threads that start later.
class SignalQueue {
 public:
  // SIGHUP is left out if it is ignored, as under nohup.
  static Result<SignalQueue> open(const std::vector<int>& numbers);

  int fd() const { return fd_.get(); }
  bool pending() const;
  // The next signal's number, or 0.
  int take() const;

 private:
  explicit SignalQueue(UniqueFd fd) : fd_(std::move(fd)) {}
  UniqueFd fd_;
};

}  // namespace hermitfs
