#pragma once

#include <cstdio>
#include <string_view>

#include "base/result.h"

namespace hermitfs {

// Long output for stdout. On a terminal it goes through $PAGER or less, in colour, and no byte of
// it can steer the terminal. Anywhere else it is written exactly.
class Pager {
 public:
  Pager();
  Pager(const Pager&) = delete;
  Pager& operator=(const Pager&) = delete;
  // Waits until the user has left the pager.
  ~Pager();

  // `colour` is the parameter of an SGR sequence, or empty. EPIPE once the reader has left.
  Status write_line(std::string_view line, std::string_view colour = {});

 private:
  void start();

  const bool is_terminal_;
  const bool is_coloured_;
  FILE* out_ = nullptr;  // from the first line on
};

}  // namespace hermitfs
