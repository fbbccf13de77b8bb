#pragma once

#include <sys/types.h>

namespace hermitfs {

// True if the thread has been told to stop, by Ctrl-C or a kill. The kernel's own interrupts come
// for every signal, timers included, whose handlers expect a file operation to go on; and none
// comes for the close() of a process that is dying already.
bool is_told_to_stop(pid_t thread);

}  // namespace hermitfs
