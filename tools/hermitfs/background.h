#pragma once

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// Going into the background in two steps. In between, the daemon still has the user's terminal, for
// its messages and for ssh's questions.
class Background {
 public:
  // Forks, and returns in the child. The parent passes signals on, and exits with 0 at release(),
  // or with the child's status if that ends first. No thread may exist yet.
  static Result<Background> enter();
  Status release(const std::string& log_path);

 private:
  explicit Background(UniqueFd parent) : parent_(std::move(parent)) {}
  UniqueFd parent_;
};

}  // namespace hermitfs
