#include "history/paths.h"

#include "base/interrupt.h"

namespace hermitfs::history {
namespace {

constexpr int64_t kPathsPerPage = 512;

std::string base_record(const Node& node) { return encode(without_time(node)); }

}  // namespace

// One call of Paths::observe(), within its transaction.
class Paths::Observer {
 public:
  Observer(Paths& paths, Origin origin, const OpenStep* step)
      : paths_(paths), origin_(origin), step_(step) {}

  Status run(const Nodes& nodes) {
    // A seed's paths are many, and as a rule the first ones.
    const bool is_empty =
        origin_ == Origin::kSeed && TRY(paths_.tables_.number("SELECT 1 FROM paths LIMIT 1")) == 0;
    for (const auto& [path, node] : nodes)
      TRY(is_empty && node.is_syncable() ? paths_.store(path, {node}) : observe(path, node));
    // What went away while a folder hid it is reported by nobody.
    for (const RelPath& folder : reappeared_) {
      TRY(paths_.for_each(folder, [&](const RelPath& path, PathRecord record) -> Result<bool> {
        if (record.hidden_by && record.hidden_by->absent() && !TRY(is_below_hidden(path)))
          TRY(set_newest(path, record, {}));
        return true;
      }));
    }
    return {};
  }

 private:
  Status observe(const RelPath& path, const Node& node) {
    PathRecord record = TRY(paths_.at(path));
    const Node earlier = record.reported();
    if (earlier == node) return {};
    if (origin_ == Origin::kSeed && node.is_syncable() && earlier.absent() && !record.hidden_by &&
        record.seeded().absent() && record.own().absent())
      return paths_.store(path, {node});

    if (node.is_unsyncable() || (node.absent() && TRY(is_below_hidden(path)))) {
      if (!node.absent() && node.kind != earlier.kind && node.kind != sync::Kind::kSideFile)
        TRY(add_pending(path, record.newest, false));
      // With no entry, an undo would pass over this step in silence and take back an earlier one.
      if (step_ != nullptr && earlier.is_syncable() &&
          (node.kind == sync::Kind::kEscapingLink || node.kind == sync::Kind::kSpecial))
        TRY(paths_.steps_.record(*step_, kSandbox, path, {earlier, node}));
      if (step_ != nullptr && origin_ == Origin::kCommand && earlier.is_syncable() &&
          (node.kind == sync::Kind::kLeftOut || is_within(left_out_, path))) {
        if (!node.absent()) left_out_.insert(path);
        TRY(paths_.steps_.record(*step_, kSandbox, path, {earlier, {sync::Kind::kLeftOut}}));
      }
      if (!record.seen_until) record.seen_until = TRY(paths_.steps_.latest_number());
      record.hidden_by = node;
      return paths_.store(path, record);
    }
    if (earlier.is_unsyncable()) reappeared_.push_back(path);
    if (earlier.kind == sync::Kind::kLeftOut) let_through_.insert(path);
    return set_newest(path, record, node);
  }

  Status set_newest(const RelPath& path, PathRecord record, const Node& node) {
    const Node before = record.newest;
    const bool is_let_through = is_within(let_through_, path);
    // While each side kept its own, the sandbox deleted its own, and not the host's.
    if (is_let_through && node.absent() && !before.absent() && !record.own().absent()) {
      TRY(paths_.reset(path, node));
      return paths_.set_own(path, record.own());
    }
    if (!is_let_through) record.seen_until.reset();
    if (!same_version(before, node)) {
      TRY(add_pending(path, before, is_let_through));
      if (is_let_through) record.seen_until = -1;
      if (step_ != nullptr && !is_let_through)
        TRY(paths_.steps_.record(*step_, kSandbox, path, {before, node}));
      record.seed_version = record.seeded();
      // To delete the sandbox's version is not to give up one's own.
      const bool is_own = origin_ == Origin::kHost && !before.same_content(node) &&
                          (node.has_content() || before.same_content(record.own()));
      record.own_version = is_own ? node : record.own();
    }
    record.newest = node;
    record.hidden_by.reset();
    TRY(paths_.tables_.run(
        "DELETE FROM pending WHERE place IN (SELECT id FROM places) AND path = ? AND base = ?",
        {path.str(), base_record(node)}));
    return paths_.store(path, record);
  }

  // A mirror's sync knows nothing of a path that only a pull lets through.
  Status add_pending(const RelPath& path, const Node& base, bool in_mirror_too) {
    return paths_.tables_.run(
        "INSERT OR IGNORE INTO pending SELECT id, ?, ? FROM places WHERE mirrored <= ?",
        {path.str(), base_record(base), in_mirror_too});
  }

  Result<bool> is_below_hidden(const RelPath& path) {
    RelPath folder = path.parent();
    if (folder == latest_folder_) return latest_answer_;
    latest_folder_ = folder;
    latest_answer_ = false;
    for (; !folder.is_root() && !latest_answer_; folder = folder.parent())
      latest_answer_ = TRY(paths_.at(folder)).reported().is_unsyncable();
    return latest_answer_;
  }

  Paths& paths_;
  const Origin origin_;
  const OpenStep* const step_;
  std::vector<RelPath> reappeared_;
  PathSet let_through_;
  PathSet left_out_;
  RelPath latest_folder_;  // siblings come in a row
  bool latest_answer_ = false;
};

Result<PathRecord> Paths::at(const RelPath& path) {
  return TRY(tables_.record<PathRecord>("SELECT record FROM paths WHERE path = ?", {path.str()}))
      .value_or(PathRecord());
}

Status Paths::store(const RelPath& path, PathRecord record) {
  for (std::optional<Node>* version : {&record.seed_version, &record.own_version})
    if (*version && same_version(**version, record.newest)) version->reset();
  if (record.hidden_by == record.newest) record.hidden_by.reset();
  if (record.newest.absent() && !record.hidden_by && !record.seed_version && !record.own_version)
    return tables_.run("DELETE FROM paths WHERE path = ?", {path.str()});
  return tables_.run("REPLACE INTO paths VALUES (?, ?)", {path.str(), encode(record)});
}

Status Paths::for_each(const RelPath& top, const Visit& visit) {
  if (!top.is_root()) {
    const PathRecord record = TRY(at(top));
    if (!TRY(visit(top, record))) return {};
  }
  // '0' is the byte after '/', and no name is long enough to sort after the other bound.
  const std::string end =
      top.is_root() ? std::string(RelPath::kMaxName + 1, '\xff') : top.str() + '0';
  for (std::string after = top.is_root() ? "" : top.str() + '/';;) {
    TRY(InterruptScope::check());
    std::vector<std::pair<RelPath, PathRecord>> page;
    TRY(tables_.query("SELECT * FROM paths WHERE path > ? AND path < ? ORDER BY path LIMIT ?",
                      {after, end, kPathsPerPage}, [&](const Tables::Row& row) -> Status {
                        RelPath path = TRY(tables_.path_in(row, 0));
                        PathRecord record = TRY(tables_.record_in<PathRecord>(row, 1));
                        page.emplace_back(std::move(path), record);
                        return {};
                      }));
    for (const auto& [path, record] : page)
      if (!TRY(visit(path, record))) return {};
    if (std::ssize(page) < kPathsPerPage) return {};
    after = page.back().first.str();
  }
}

Result<int64_t> Paths::count() { return tables_.number("SELECT count(*) FROM paths"); }

Status Paths::observe(const Nodes& nodes, Origin origin, const OpenStep* step) {
  if (nodes.empty()) return {};
  return tables_.transact([&] { return Observer(*this, origin, step).run(nodes); });
}

Status Paths::set_own(const RelPath& path, const Node& node) {
  return tables_.transact([&]() -> Status {
    PathRecord record = TRY(at(path));
    record.own_version = node;
    return store(path, record);
  });
}

Status Paths::reset(const RelPath& path, const Node& node) {
  return tables_.transact([&]() -> Status {
    TRY(tables_.run("DELETE FROM pending WHERE place IN (SELECT id FROM places) AND path = ?",
                    {path.str()}));
    return store(path, {node});
  });
}

Status Paths::clear() {
  return tables_.transact([&]() -> Status {
    TRY(tables_.run("DELETE FROM paths"));
    return tables_.run("DELETE FROM pending");
  });
}

Result<std::vector<PlaceRecord>> Paths::places() {
  std::vector<PlaceRecord> places;
  TRY(tables_.query("SELECT * FROM places", {}, [&](const Tables::Row& row) {
    places.push_back({row.number(0), std::string(row.bytes(1)), row.number(2) != 0,
                      row.number(3) != 0, static_cast<uint64_t>(row.number(4))});
    return Status();
  }));
  return places;
}

Result<std::optional<PlaceRecord>> Paths::find_place(const std::string& folder) {
  for (PlaceRecord& place : TRY(places()))
    if (place.folder == folder) return std::move(place);
  return std::nullopt;
}

Result<PlaceRecord> Paths::add_place(const std::string& folder, bool mirrored) {
  PlaceRecord place{.folder = folder, .mirrored = mirrored};
  const auto add_base = [&](const RelPath& path, const PathRecord& record) -> Result<bool> {
    if (record.seed_version || record.reported().is_unsyncable())
      TRY(tables_.run("INSERT INTO pending VALUES (?, ?, ?)",
                      {place.id, path.str(), base_record(record.seeded())}));
    return true;
  };
  TRY(tables_.transact([&]() -> Status {
    place.id =
        TRY(tables_.insert("INSERT INTO places VALUES (NULL, ?, ?, 0, 0)", {folder, mirrored}));
    return mirrored ? Status() : for_each({}, add_base);
  }));
  return place;
}

Status Paths::store_place(const PlaceRecord& place) {
  return tables_.run("UPDATE places SET holding = ?, lost = ? WHERE id = ?",
                     {place.holding, static_cast<int64_t>(place.lost), place.id});
}

Status Paths::erase_place(Place place) {
  return tables_.transact([&]() -> Status {
    TRY(tables_.run("DELETE FROM pending WHERE place = ?", {place}));
    return tables_.run("DELETE FROM places WHERE id = ?", {place});
  });
}

Result<Nodes> Paths::pending(Place place) {
  Nodes bases;
  TRY(tables_.query("SELECT path, base FROM pending WHERE place = ?", {place},
                    [&](const Tables::Row& row) -> Status {
                      RelPath path = TRY(tables_.path_in(row, 0));
                      const Node base = TRY(tables_.record_in<Node>(row, 1));
                      bases.emplace(std::move(path), base);
                      return {};
                    }));
  return bases;
}

Result<size_t> Paths::count_pending(Place place) {
  size_t count = 0;
  TRY(tables_.query("SELECT base, record FROM pending LEFT JOIN paths USING (path) WHERE place = ?",
                    {place}, [&](const Tables::Row& row) -> Status {
                      const Node base = TRY(tables_.record_in<Node>(row, 0));
                      const PathRecord record = TRY(tables_.record_in<PathRecord>(row, 1));
                      if (!record.is_out_of_sight() && !same_version(base, record.newest)) ++count;
                      return {};
                    }));
  return count;
}

Result<bool> Paths::is_pending(Place place, const RelPath& path) {
  return TRY(tables_.number("SELECT 1 FROM pending WHERE place = ? AND path = ?",
                            {place, path.str()})) != 0;
}

Result<Node> Paths::base(Place place, const RelPath& path) {
  const std::optional<Node> stored = TRY(tables_.record<Node>(
      "SELECT base FROM pending WHERE place = ? AND path = ?", {place, path.str()}));
  return stored ? *stored : TRY(at(path)).newest;
}

Status Paths::set_base(Place place, const RelPath& path, const Node& base) {
  return tables_.transact([&]() -> Status {
    const PathRecord record = TRY(at(path));
    if (same_version(base, record.newest) && !record.reported().is_unavailable())
      return tables_.run("DELETE FROM pending WHERE place = ? AND path = ?", {place, path.str()});
    return tables_.run("REPLACE INTO pending VALUES (?, ?, ?)",
                       {place, path.str(), base_record(base)});
  });
}

}  // namespace hermitfs::history
