#pragma once

#include <sys/prctl.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string_view>

namespace hermitfs {

// Changes the name that ps(1) shows, as far as it fits, so that whoever kills the agent by name
// misses this process.
inline void set_process_title(const char* title) {
  ::prctl(PR_SET_NAME, title);
  const size_t room = std::strlen(program_invocation_name);
  std::fill_n(program_invocation_name, room, '\0');
  std::string_view(title).copy(program_invocation_name, room);
}

}  // namespace hermitfs
