#pragma once

// Reading what the providers' programs print.

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace hermitfs {

// An error message as one printable line of bounded length, without colours and without the frame
// that the OpenShell CLI draws around wrapped text.
std::string one_line(std::string_view output);

// The last JSON object or array that has its lines to itself, since warnings may surround it. Null
// if there is none.
nlohmann::json json_in_output(const std::string& output);

// Empty unless `object` has a string under `key`.
std::string text_in(const nlohmann::json& object, const char* key);

// RFC 3339 into seconds since 1970. Go's zero time, in the year 1, counts as none.
std::optional<int64_t> parse_timestamp(const std::string& text);

}  // namespace hermitfs
