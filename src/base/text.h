#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hermitfs {

// Bytes from anywhere, made safe for a terminal, a log or JSON: control characters, direction
// overrides and whatever is not UTF-8 become \xNN. It preserves errno, so it may be called
// between a failed call and os_error().
std::string printable(std::string_view bytes);

// One word for a POSIX shell, whatever `text` holds.
std::string shell_quote(std::string_view text);

// Whether `path` is `folder` or lies below it, by their names alone.
bool folder_contains(const std::string& folder, const std::string& path);

// Nothing unless all of `digits` is a number that fits.
std::optional<uint64_t> parse_number(std::string_view digits, int base = 10);
// The number that `text` starts with; 0 if there is none, or it does not fit.
uint64_t leading_number(std::string_view text, int base = 10);

// Removes the text up to and with `terminator` from the start of `rest`, and returns it without.
std::string_view take_field(std::string_view& rest, char terminator);
// The fields of `text`. The last one may lack its terminator.
std::vector<std::string> split_records(std::string_view text, char terminator = '\n');

// "1 file", "2 files".
std::string count_of(uint64_t count, std::string_view noun);

std::string to_hex(std::string_view bytes);

// Only A to Z change.
std::string to_lower(std::string_view text);

}  // namespace hermitfs
