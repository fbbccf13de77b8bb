#pragma once

// What the backends' resolve() functions check and normalise settings with. Errors are EINVAL.

#include <string>
#include <vector>

#include "backends/options.h"

namespace hermitfs {

// "ORIGIN: 'VALUE' `problem`".
Error invalid_setting(const Settings::Text& setting, std::string_view problem);
bool matches_regex(const std::string& text, const char* pattern);
bool is_name_character(unsigned char c);
Status check_sandbox_name(const Settings::Text& name);

// Paths on the host are stored absolute, since the daemon and `prune` run in other folders.
void make_absolute(std::string& path);
// Leaves a bare name, which is looked up in PATH.
void make_program_absolute(std::string& program);
// As realpath(3). A missing path is no error here: `recreate` must work after it is gone.
void make_canonical(std::string& path);
// The workspace, or else the current folder.
std::string project_folder(const Settings& settings);

// Without "." and "..", or a slash at the end.
std::string normal_path(const std::string& path);
// For a folder in the sandbox. "~/a" becomes "a", since relative paths start at the home.
void normalize_remote_path(std::string& path);
// Normalises it too.
Status require_below(Settings::Text& folder, const std::vector<std::string>& tops);

}  // namespace hermitfs
