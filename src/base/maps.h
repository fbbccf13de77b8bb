#pragma once

namespace hermitfs {

// A pointer to the value that `map` has under `key`; null if it has none.
template <class Map, class Key>
auto* find_ptr(Map& map, const Key& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

}  // namespace hermitfs
