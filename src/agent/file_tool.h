#pragma once

// The agent's program as a command in the sandbox. With it the OpenClaw plugin reaches the folders
// that a mount does not show, whatever tools the image lacks. PATH lies below ROOT, and no link
// leads out of ROOT.
//
//   --files stat    ROOT PATH        prints "file|directory|other SIZE MTIME_MS"
//   --files list    ROOT PATH        prints "d" or "-", the name and a NUL for each entry
//   --files read    ROOT PATH BYTES  prints at most BYTES of a file
//   --files replace ROOT PATH        makes PATH a folder of what stdin holds, all of it or nothing
//
// For `replace` each entry is its path, mode and size, each ended by a NUL, and then that many
// bytes of content or of a link's target. Folders come before what they hold. An empty path is the
// end.

#include <span>

namespace hermitfs {

inline constexpr const char* kFileToolFlag = "--files";

// Takes the words after the flag. The status is 0, 2 if PATH is missing, or else 1.
int run_file_tool(std::span<char*> words);

}  // namespace hermitfs
