#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"

namespace hermitfs {

inline constexpr size_t kMaxGitConfigSize = 1 << 20;

// One setting. The views last as long as the call that is given it.
struct GitSetting {
  std::string_view section;  // in lower case, like the name
  std::optional<std::string_view> subsection;
  std::string_view name;
  std::optional<std::string_view> value;  // absent for a bare name, which means true
  // Its place in the text, from its name to the end of its last line.
  size_t begin = 0;
  size_t end = 0;

  // As `git config --list` spells it.
  std::string key() const;
};

// Reads a config file as git does, but follows no include. Whatever git rejects is rejected, and so
// is a NUL byte, at which git would cut a key short. It stops at the first error of `visit`.
Status parse_git_config(std::string_view text,
                        const std::function<Status(const GitSetting&)>& visit);

// True if git stops with an error on reading this, before it acts on any of it.
bool is_malformed_git_config(std::string text);

}  // namespace hermitfs
