#pragma once

// A setting that the host's tools must not obey is served as a comment that holds it in
// hexadecimal. A tool that rewrites the file keeps the comment, and the setting is then put back.

#include <string>
#include <string_view>
#include <vector>

namespace hermitfs {

// A config as it is served.
struct ServedConfig {
  std::string text;
  std::vector<std::string> hidden;  // the keys, or else the lines; not printable
};

// The comment for one setting's text.
std::string hide_setting(std::string_view setting);
bool has_hidden_settings(std::string_view text);
// `text`, with each such comment turned back into its setting.
std::string restore_settings(std::string_view text);
// Likewise for a git config. A key that has been set anew replaces the hidden one, as git would.
std::string restore_git_settings(std::string_view text);

// Mercurial's hgrc and Jujutsu's TOML, with all hidden but a few settings that run nothing.
ServedConfig serve_mercurial_config(std::string_view text);
ServedConfig serve_jujutsu_config(std::string_view text);

}  // namespace hermitfs
