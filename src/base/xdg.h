#pragma once

#include <string>

#include "base/result.h"

namespace hermitfs {

// $HOME, or the account's home folder.
Result<std::string> home_folder();

// $XDG_STATE_HOME/hermitfs and $XDG_CACHE_HOME/hermitfs, as absolute paths. Nothing is made.
Result<std::string> state_home_path();
Result<std::string> cache_home_path();

// The same two, or their subfolder `below`, made with make_private_folder().
Result<std::string> state_home(const std::string& below = {});
Result<std::string> cache_home(const std::string& below = {});

// Makes `path` and its missing parents with mode 0700. One that another user owns is refused, and
// one that others could enter is closed to them.
Status make_private_folder(const std::string& path);

}  // namespace hermitfs
