#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "base/text.h"

namespace hermitfs {

// Null for an empty text, and printable() otherwise.
inline nlohmann::ordered_json text_or_null(const std::string& text) {
  return text.empty() ? nlohmann::ordered_json() : nlohmann::ordered_json(printable(text));
}

}  // namespace hermitfs
