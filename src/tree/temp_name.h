#pragma once

#include <string_view>

namespace hermitfs {

// hermitfs writes a file under a temporary name first: this prefix, 16 hexadecimal digits and this
// suffix. No such name is synced, listed on a mount, or reported to those who watch one.
inline constexpr std::string_view kTempPrefix = ".hermitfs-";
inline constexpr std::string_view kTempSuffix = ".tmp";
inline constexpr size_t kTempTagDigits = 16;

inline bool is_temp_name(std::string_view name) {
  return name.size() == kTempPrefix.size() + kTempTagDigits + kTempSuffix.size() &&
         name.starts_with(kTempPrefix) && name.ends_with(kTempSuffix) &&
         name.find_first_not_of("0123456789abcdef", kTempPrefix.size()) ==
             name.size() - kTempSuffix.size();
}

}  // namespace hermitfs
