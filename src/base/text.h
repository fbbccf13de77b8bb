#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace hermitfs {

// Bytes from anywhere, made safe for a terminal, a log or JSON: control characters, direction
// overrides and whatever is not UTF-8 become \xNN. It preserves errno, so it may be called
// between a failed call and os_error().
std::string printable(std::string_view bytes);

// One word for a POSIX shell, whatever `text` holds.
std::string shell_quote(std::string_view text);

// Whether `path` is `folder` or lies below it, by their names alone.
bool folder_contains(const std::string& folder, const std::string& path);

// Nothing unless all of `digits` is a decimal number that fits.
std::optional<uint64_t> parse_number(std::string_view digits);

std::string to_hex(std::string_view bytes);

// Only A to Z change.
std::string to_lower(std::string_view text);

}  // namespace hermitfs
