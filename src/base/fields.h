#pragma once

#include <tuple>

// Names the members that encode() writes and decode() reads. A member's place in the list is its
// field number, so a stored record takes new members at the end only.
#define HERMITFS_FIELDS(...)                      \
  auto fields() { return std::tie(__VA_ARGS__); } \
  auto fields() const { return std::tie(__VA_ARGS__); }
