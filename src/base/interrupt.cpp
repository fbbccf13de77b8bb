#include "base/interrupt.h"

namespace hermitfs {
namespace {
thread_local const InterruptScope* innermost_scope = nullptr;
}

InterruptScope::InterruptScope(std::function<bool()> is_cancelled)
    : is_cancelled_(std::move(is_cancelled)), outer_(std::exchange(innermost_scope, this)) {}

InterruptScope::~InterruptScope() { innermost_scope = outer_; }

bool InterruptScope::interrupted() {
  for (const InterruptScope* scope = innermost_scope; scope != nullptr; scope = scope->outer_)
    if (scope->is_cancelled_()) return true;
  return false;
}

Status InterruptScope::check(const std::stop_token& stop) {
  if (stop.stop_requested() || interrupted()) return Error{EINTR, "interrupted"};
  return {};
}

}  // namespace hermitfs
