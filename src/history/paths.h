#pragma once

// The sandbox's newest tree, and how each folder on the host stands to it.
//
// A path's *base* in a folder is the version that the two last agreed on: the seed's, or that of
// the last pull or push. Only bases that differ from the newest version are stored. Those paths are
// *pending*, and a pull looks at no others.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "history/steps.h"

namespace hermitfs::history {

struct PathRecord {
  Node newest;  // the sandbox's latest version that could cross
  // What the sandbox reports in its place, while the path or a folder above it cannot cross.
  std::optional<Node> hidden_by;
  // These two are stored only where they differ from `newest`.
  std::optional<Node> seed_version;
  std::optional<Node> own_version;
  // The latest step before `newest` stopped crossing; -1 if no step has had that version.
  std::optional<int64_t> seen_until;
  HERMITFS_FIELDS(newest, hidden_by, seed_version, own_version, seen_until)

  const Node& reported() const { return hidden_by ? *hidden_by : newest; }
  const Node& seeded() const { return seed_version ? *seed_version : newest; }
  // The latest version that the host made.
  const Node& own() const { return own_version ? *own_version : newest; }
  // The rules leave it on its side, or a folder above it hides it.
  bool is_out_of_sight() const {
    return hidden_by && (hidden_by->absent() || hidden_by->kind == sync::Kind::kLeftOut);
  }
};

struct PlaceRecord {
  Place id = 0;
  std::string folder;
  // A mirror's workspace. Only what the sync holds back is pending there.
  bool mirrored = false;
  // The wipe guard's state.
  bool holding = false;
  uint64_t lost = 0;
};

using Nodes = std::map<RelPath, Node>;

// Thread-safe.
class Paths {
 public:
  // kCommand is as kSandbox. A path that the rules leave out from then on gets an entry too, since
  // the command may have changed it unseen.
  enum class Origin { kSeed, kHost, kSandbox, kCommand };

  Paths(Tables& tables, Steps& steps) : tables_(tables), steps_(steps) {}

  // An empty one for a path that is unknown.
  Result<PathRecord> at(const RelPath& path);
  // Visits `top` and all below it, each folder before what it holds, until `visit` returns false.
  // No lock is held during a visit.
  using Visit = std::function<Result<bool>(const RelPath&, const PathRecord&)>;
  Status for_each(const RelPath& top, const Visit& visit);
  Result<int64_t> count();

  // Records what the sandbox has now. The changes become entries of `step`, if one is given, but
  // for those of paths that the rules have only just let through.
  Status observe(const Nodes& nodes, Origin origin, const OpenStep* step);
  Status set_own(const RelPath& path, const Node& node);
  // As if the seed had given `node` there, and nothing had changed it since.
  Status reset(const RelPath& path, const Node& node);
  // Forgets the tree and all bases.
  Status clear();

  Result<std::vector<PlaceRecord>> places();
  Result<std::optional<PlaceRecord>> find_place(const std::string& folder);
  // Its bases are the seed's versions, unless it is mirrored.
  Result<PlaceRecord> add_place(const std::string& folder, bool mirrored);
  Status store_place(const PlaceRecord& place);
  Status erase_place(Place place);

  // With their bases. A path that has stopped crossing is among them until a pull has named it.
  Result<Nodes> pending(Place place);
  // How many of them a pull would merge.
  Result<size_t> count_pending(Place place);
  Result<bool> is_pending(Place place, const RelPath& path);
  Result<Node> base(Place place, const RelPath& path);
  Status set_base(Place place, const RelPath& path, const Node& base);

 private:
  class Observer;

  Status store(const RelPath& path, PathRecord record);

  Tables& tables_;
  Steps& steps_;
};

}  // namespace hermitfs::history
