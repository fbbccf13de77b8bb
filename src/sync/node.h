#pragma once

#include <sys/stat.h>

#include <cstdint>

#include "base/digest.h"
#include "base/fields.h"

namespace hermitfs::sync {

inline constexpr uint64_t kMaxFileSize = uint64_t{1} << 40;
// No set-id or sticky bit crosses.
inline constexpr uint16_t kSyncedModeBits = 0777;

enum class Kind : uint8_t {
  kAbsent,
  // Syncable.
  kFile,
  kFolder,
  kSymlink,
  // Present, but not syncable. None of these is ever taken for a deletion.
  kLeftOut,
  kSpecial,  // a FIFO, socket or device
  kEscapingLink,
  kTooLarge,
  kUnreadable,
  kSideFile,      // of a database
  kBusyDatabase,  // in the middle of a transaction
  kLast = kBusyDatabase,
};

// What one side has at one path. A symlink's content is its target.
struct Node {
  Kind kind = Kind::kAbsent;
  uint8_t error = 0;  // the errno if it is unreadable, and the Reason if it is left out
  uint16_t mode = 0;  // permissions; the type alone if it is left out
  uint64_t size = 0;
  int64_t mtime_ns = 0;  // of a file
  Digest digest;
  HERMITFS_FIELDS(kind, error, mode, size, mtime_ns, digest)
  bool operator==(const Node&) const = default;

  bool absent() const { return kind == Kind::kAbsent; }
  bool is_file() const { return kind == Kind::kFile; }
  bool is_empty_file() const { return is_file() && size == 0; }
  bool is_folder() const { return kind == Kind::kFolder; }
  bool is_symlink() const { return kind == Kind::kSymlink; }
  bool has_content() const { return is_file() || is_symlink(); }
  bool is_syncable() const { return has_content() || is_folder(); }
  bool is_unsyncable() const { return !absent() && !is_syncable(); }
  // It would be syncable, if it could be read now.
  bool is_unavailable() const { return kind == Kind::kUnreadable || kind == Kind::kBusyDatabase; }

  // As st_mode, for a syncable node.
  uint32_t file_mode() const {
    if (is_symlink()) return S_IFLNK | ACCESSPERMS;
    return (is_folder() ? S_IFDIR : S_IFREG) | (mode & ALLPERMS);
  }
  // Ignores modes and times.
  bool same_content(const Node& other) const {
    return kind == other.kind && size == other.size && digest == other.digest;
  }
};

enum class Role : uint8_t { kHost, kSandbox };

inline Role opposite(Role role) { return role == Role::kHost ? Role::kSandbox : Role::kHost; }

// One for each side.
template <class T>
struct Both {
  T host{};
  T sandbox{};
  HERMITFS_FIELDS(host, sandbox)
  bool operator==(const Both&) const = default;

  T& operator[](Role role) { return role == Role::kHost ? host : sandbox; }
  const T& operator[](Role role) const { return role == Role::kHost ? host : sandbox; }
};

}  // namespace hermitfs::sync
