#pragma once

// A version of a path is a sync::Node. Its bytes are in the Store, if they were kept.

#include <cstdint>
#include <set>
#include <string_view>

#include "base/rel_path.h"
#include "sync/node.h"

namespace hermitfs::history {

using sync::Node;

// A tree that steps change: the sandbox's, or a folder on the host.
using Place = int64_t;
inline constexpr Place kSandbox = 0;

inline constexpr Node kNewFolder{.kind = sync::Kind::kFolder, .mode = 0755};

// A new time alone makes no new version.
inline bool same_version(const Node& a, const Node& b) {
  return a.same_content(b) && a.mode == b.mode;
}

inline Node without_time(Node node) {
  node.mtime_ns = 0;
  return node;
}

inline bool has_bytes(const Node& node) { return node.has_content() && node.size > 0; }

inline Node with_bytes(Node node, std::string_view bytes) {
  node.size = bytes.size();
  node.digest = Digest::of(bytes);
  return node;
}

using PathSet = std::set<RelPath>;

// Whether `path` is one of `tops` or lies below one.
inline bool is_within(const PathSet& tops, RelPath path) {
  for (; !tops.empty(); path = path.parent())
    if (const bool found = tops.contains(path); found || path.is_root()) return found;
  return false;
}

// With none chosen, every path is.
inline bool is_chosen(const PathSet& chosen, const RelPath& path) {
  return chosen.empty() || is_within(chosen, path);
}

inline bool is_above_chosen(const PathSet& chosen, const RelPath& folder) {
  const auto next = chosen.lower_bound(folder);
  return next != chosen.end() && folder.contains(*next);
}

}  // namespace hermitfs::history
