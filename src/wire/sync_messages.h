#pragma once

// A sync::Peer's calls as messages. They work on a session that the agent holds. Without a session,
// or once its root is gone, they fail with ESTALE.

#include <optional>
#include <vector>

#include "policy/rules.h"
#include "sync/bucket_sums.h"
#include "sync/folder_location.h"
#include "sync/side.h"
#include "wire/protocol.h"

namespace hermitfs::msg {

struct SyncFacts {
  int64_t clock_ns = 0;
  std::optional<FileId> root;  // absent if it must be pinned anew
  sync::FolderLocation location;
  HERMITFS_FIELDS(clock_ns, root, location)
};

// Needs no session, and is answered at once.
struct SyncProbe : ConnectionRequest<kSyncMethods + 1, SyncFacts> {};

struct SyncOpened {
  sync::BucketSums actual;
  sync::Report report;
  std::string boot;  // see sync::boot_of()
  HERMITFS_FIELDS(actual, report, boot)
};

// Starts a session, in place of any other.
struct SyncOpen : ConnectionRequest<kSyncMethods + 2, SyncOpened> {
  uint64_t session = 0;
  FileId root;
  RuleSet rules;
  sync::BucketSums assumed;
  // If not, it is for snapshots: no command waits for a large scan, nor sends its changes along.
  bool mirrors = false;
  HERMITFS_FIELDS(session, root, rules, assumed, mirrors)
};

struct SyncClose : ConnectionRequest<kSyncMethods + 3> {};

struct SyncScan : ConnectionRequest<kSyncMethods + 4, sync::Report> {
  sync::ScanMode scan_mode = sync::ScanMode::kNone;
  std::vector<RelPath> rehash;
  uint64_t snapshot = 0;  // see sync::Peer::Snapshot for these two
  bool exact = false;
  HERMITFS_FIELDS(scan_mode, rehash, snapshot, exact)
};

struct SyncRelease : ConnectionRequest<kSyncMethods + 15> {
  uint64_t snapshot = 0;
  HERMITFS_FIELDS(snapshot)
};

// Its reply has only outcomes.
struct SyncApply : ConnectionRequest<kSyncMethods + 5, sync::Report> {
  std::vector<sync::Delta> deltas;
  HERMITFS_FIELDS(deltas)
};

// The replies to these two are empty.
struct SyncStage : ConnectionRequest<kSyncMethods + 13, sync::Report> {
  std::vector<sync::Delta> deltas;
  HERMITFS_FIELDS(deltas)
};

struct SyncPublishStage : ConnectionRequest<kSyncMethods + 14, sync::Report> {};

struct SyncRead : ConnectionRequest<kSyncMethods + 6, sync::ExtentData> {
  std::vector<sync::Extent> extents;
  HERMITFS_FIELDS(extents)
};

struct SyncChunks : ConnectionRequest<kSyncMethods + 7, sync::Chunks> {
  sync::ChunkQuery query;
  HERMITFS_FIELDS(query)
};

struct SyncPrecheck : ConnectionRequest<kSyncMethods + 11> {
  sync::Delta first;
  HERMITFS_FIELDS(first)
};

// Later requests are answered while this one waits for the disk.
struct SyncFlush : ConnectionRequest<kSyncMethods + 12> {
  std::vector<RelPath> paths;
  HERMITFS_FIELDS(paths)
};

// All that the host has for this session is on its way.
struct SyncCaughtUp : ConnectionRequest<kSyncMethods + 8> {};

// A scan would find changes. It is sent at most once between two scans.
struct SyncDirty {
  static constexpr Method kMethod = kSyncMethods + 9;
};

// What a command changed, sent ahead of its exit.
struct SyncUpdates {
  static constexpr Method kMethod = kSyncMethods + 10;

  uint64_t session = 0;
  sync::Report report;
  HERMITFS_FIELDS(session, report)
};

}  // namespace hermitfs::msg
