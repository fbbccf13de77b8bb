#pragma once

// A sync::Peer's calls as messages. They work on a session that the agent holds, so none is
// repeated on another connection. Without a session, or once its root is gone, they fail with
// ESTALE.

#include <optional>
#include <vector>

#include "policy/rules.h"
#include "sync/lineage.h"
#include "sync/side.h"
#include "sync/summary.h"
#include "wire/protocol.h"

namespace hermitfs::msg {

template <Method kNumber, class Answer>
struct SyncRequest {
  static constexpr Method kMethod = kSyncMethods + kNumber;
  static constexpr Delivery kDelivery = Delivery::kUnrepeated;
  using Reply = Answer;
};

struct SyncFacts {
  int64_t clock_ns = 0;
  std::optional<FileId> root;  // absent if it must be pinned anew
  sync::Lineage lineage;
  HERMITFS_FIELDS(clock_ns, root, lineage)
};

// Needs no session, and is answered at once.
struct SyncSurvey : SyncRequest<1, SyncFacts> {};

struct SyncOpened {
  sync::Summary actual;
  sync::Report report;
  std::string boot;  // see sync::boot_of()
  HERMITFS_FIELDS(actual, report, boot)
};

// Starts a session, in place of any other.
struct SyncOpen : SyncRequest<2, SyncOpened> {
  uint64_t session = 0;
  FileId root;
  RuleSet rules;
  sync::Summary believed;
  bool mirrors = false;  // if not, the agent changes nothing and sends no events
  HERMITFS_FIELDS(session, root, rules, believed, mirrors)
};

struct SyncClose : SyncRequest<3, Done> {};

struct SyncLook : SyncRequest<4, sync::Report> {
  sync::Depth depth = sync::Depth::kNone;
  std::vector<RelPath> doubted;
  HERMITFS_FIELDS(depth, doubted)
};

// Its reply has outcomes alone.
struct SyncApply : SyncRequest<5, sync::Report> {
  std::vector<sync::Step> steps;
  HERMITFS_FIELDS(steps)
};

struct SyncRead : SyncRequest<6, sync::Contents> {
  std::vector<sync::Extent> extents;
  HERMITFS_FIELDS(extents)
};

struct SyncChunks : SyncRequest<7, sync::Chunks> {
  sync::ChunkQuery query;
  HERMITFS_FIELDS(query)
};

struct SyncAdmit : SyncRequest<11, Done> {
  sync::Step first;
  HERMITFS_FIELDS(first)
};

// Later requests are answered while this one waits for the disk.
struct SyncFlush : SyncRequest<12, Done> {
  std::vector<RelPath> paths;
  HERMITFS_FIELDS(paths)
};

// All that the host has for this session is on its way.
struct SyncCaughtUp : SyncRequest<8, Done> {};

// A look would find something. It is sent once between two looks.
struct SyncDirty {
  static constexpr Method kMethod = kSyncMethods + 9;
};

// What a command changed, ahead of its exit.
struct SyncNews {
  static constexpr Method kMethod = kSyncMethods + 10;

  uint64_t session = 0;
  sync::Report report;
  HERMITFS_FIELDS(session, report)
};

}  // namespace hermitfs::msg
