#include "history/versions.h"

#include <algorithm>

#include "policy/symlink_rule.h"
#include "sync/content.h"

namespace hermitfs::history {
namespace {

constexpr size_t kFetchedAtOnce = 4096;

Error not_kept() { return {ENOENT, "the history has not kept that version"}; }

// Stores the deltas of a transfer. A change reuses nothing but the path's own earlier version.
class StoreSink final : public sync::Sink {
 public:
  StoreSink(History& history, Need need, int64_t used)
      : store_(history.store()), writer_(store_, history.room_for(need)), used_(used) {}

  void set_basis(const RelPath& path, ContentId content) { bases_[path] = content; }
  Status flush() { return writer_.flush(); }

  Status apply(std::vector<sync::Delta> deltas) override {
    for (const sync::Delta& delta : deltas) {
      const Status stored = store(delta);
      if (!stored && stored.code() != sync::kRaced && stored.code() != kDamaged) return stored;
    }
    return {};
  }

  Future<sync::Chunks> chunks(const sync::ChunkQuery& query) override {
    sync::Chunks chunks;
    sync::Chunker chunker(query.average, chunks);
    const Status read =
        ContentReader(store_, bases_[query.path])
            .for_each(
                0, query.length,
                [&](std::string_view block) { return chunker.add(block), Status(); },
                [&](uint64_t hole) {
                  chunker.cut();
                  return chunks.list.push_back({.length = hole, .is_hole = true}), Status();
                });
    chunker.cut();
    return ready_future<sync::Chunks>(read ? std::move(chunks) : sync::Chunks());
  }

 private:
  Status store(const sync::Delta& delta) {
    if (delta.first) writer_.begin({.path = delta.path, .used = used_}, delta.wanted.size);
    if (delta.first && delta.appends) TRY(reuse(delta.path, 0, delta.expected.size));
    if (delta.reuse)
      TRY(reuse(delta.path, delta.reuse->offset, delta.reuse->length));
    else
      TRY(delta.hole > 0 ? writer_.add_hole(delta.hole) : writer_.add(delta.data));
    return delta.last ? writer_.end(delta.wanted) : Status();
  }

  Status reuse(const RelPath& path, uint64_t offset, uint64_t length) {
    return ContentReader(store_, bases_[path])
        .for_each(
            offset, length, [&](std::string_view block) { return writer_.add(block); },
            [&](uint64_t hole) { return writer_.add_hole(hole); });
  }

  Store& store_;
  ContentWriter writer_;
  const int64_t used_;
  std::map<RelPath, ContentId> bases_;
};

Result<int64_t> used_by(History& history, Need need) {
  if (need == Need::kCopy) return 0;
  return TRY(history.label_for_next_step({})).used;
}

}  // namespace

Result<Versions::Offer> Versions::find(const RelPath& path, const Node& node) {
  if (node.size == 0) return Offer();
  if (const ContentId content = TRY(store_.find_anywhere(path, node))) return Offer{content};
  if (!workspace_) return not_kept();
  if (node.is_symlink()) {
    const Result<Attr> link = workspace_->stat(path);
    std::string target =
        link ? contained_target(path, link->target, workspace_->root_path()).value_or("") : "";
    if (Digest::of(target) != node.digest) return not_kept();
    return Offer{.bytes = std::move(target)};
  }
  // A file that has only grown still begins with its earlier versions.
  const Result<sync::Content> file = sync::Content::open(*workspace_, path);
  Hasher hasher;
  if (!file || !file->add_to(hasher, 0, node.size) || hasher.digest() != node.digest)
    return not_kept();
  return Offer{.file = path};
}

Result<std::string> Versions::read_part(const Offer& offer, uint64_t offset, uint64_t length) {
  if (!offer.file.is_root())
    return TRY(sync::Content::open(*workspace_, offer.file)).read(offset, length);
  if (offer.content == 0) return offer.bytes.substr(std::min(offset, offer.bytes.size()), length);
  if (!reading_ || reading_->first != offer.content)
    reading_.emplace(offer.content, ContentReader(store_, offer.content));
  return reading_->second.read(offset, length);
}

Result<std::string> Versions::read_whole(const RelPath& path, const Node& node) {
  const Offer offer = TRY(find(path, node));
  std::string bytes = TRY(read_part(offer, 0, node.size));
  Hasher hasher;
  hasher.add(bytes);
  if (hasher.digest() != node.digest) return not_kept();
  return bytes;
}

Status Versions::offer(const RelPath& name, const RelPath& path, const Node& node) {
  Offer found = TRY(find(path, node));
  // Once its first piece is sent, damage would show as no more than a wrong digest.
  if (found.content != 0 && node.size <= sync::kBatchBytes) TRY(read_part(found, 0, node.size));
  offers_[name] = std::move(found);
  return {};
}

// A piece that cannot be read fails its own file's digest, and no other's.
Future<sync::ExtentData> Versions::read(std::vector<sync::Extent> extents) {
  sync::ExtentData pieces;
  for (const sync::Extent& extent : extents)
    pieces.push_back(read_part(offers_[extent.path], extent.offset, extent.length).value_or(""));
  return ready_future<sync::ExtentData>(std::move(pieces));
}

Future<sync::Chunks> Versions::chunks(const sync::ChunkQuery& query) {
  const Offer& offer = offers_[query.path];
  Result<sync::Chunks> layout = sync::Chunks();
  if (offer.content != 0) {
    layout = ContentReader(store_, offer.content).layout(query.length);
  } else if (!offer.file.is_root()) {
    if (const auto file = sync::Content::open(*workspace_, offer.file))
      layout = sync::chunk_file(*file, {.length = query.length});
  }
  return ready_future<sync::Chunks>(layout.value_or({}));
}

Result<Nodes> copy_from_workspace(History& history, PinnedTree& workspace, const Nodes& wanted,
                                  Need need) {
  Nodes lacking;
  const int64_t used = TRY(used_by(history, need));
  ContentWriter writer(history.store(), history.room_for(need));
  const PinnedTree::Burst burst(workspace);
  for (const auto& [path, node] : wanted) {
    if (!has_bytes(node) || TRY(history.store().find(path, node))) continue;
    const Result<Attr> attr = workspace.stat(path);
    if (!attr ||
        (node.is_file() && attr->size != node.size && !sync::has_database_size(node.size))) {
      lacking.emplace(path, node);
      continue;
    }
    // Trying a file that cannot fit would fill the store only to empty it again.
    const uint64_t size = sync::stored_size(*attr);
    if (size >= sync::kLargeFile && !history.make_room(size, need)) continue;
    const bool own = TRY(history.paths().at(path)).own().same_content(node);
    const Status written = write_from_tree(writer, {path, true, own, used}, workspace, node);
    if (lacks_room(written.code()) || written.code() == EINTR) return written.error();
    if (!written) lacking.emplace(path, node);
  }
  TRY(writer.flush());
  return lacking;
}

Status fetch(History& history, sync::Source& sandbox, const Nodes& wanted, Need need,
             const sync::TransferOptions& options) {
  const int64_t used = TRY(used_by(history, need));
  StoreSink sink(history, need, used);
  Status fits;
  std::vector<std::pair<const RelPath*, const Node*>> missing;
  for (const auto& [path, node] : wanted) {
    if (!has_bytes(node) || TRY(history.store().share({.path = path, .used = used}, node)))
      continue;
    if (const Status room = history.check_room(node.size); room)
      missing.emplace_back(&path, &node);
    else
      fits = room;
  }
  std::ranges::stable_sort(missing, {}, [](const auto& file) {
    return file.second->size < sync::kBatchBytes ? 0 : file.second->size;
  });

  for (auto next = missing.begin(); next != missing.end();) {
    std::vector<sync::TransferItem> items;
    for (; next != missing.end() && items.size() < kFetchedAtOnce; ++next) {
      const auto [path, node] = *next;
      // A large file goes by itself, so that the others are stored even if it does not fit.
      const bool is_large = node->size > sync::kMaxStashedFile;
      if (is_large && !items.empty()) break;
      items.push_back({.delta = {.path = *path, .wanted = *node}, .origin = *path});
      if (!is_large) continue;
      const Node earlier = TRY(history.paths().at(*path)).newest;
      const std::optional<StoredContent> basis = TRY(history.store().find(*path, earlier));
      if (!basis || !earlier.is_file()) continue;
      sink.set_basis(*path, basis->id);
      items.back().delta.expected = earlier;
      items.back().shares_chunks = true;
    }
    TRY(sync::transfer(sandbox, sink, items, options));
    TRY(sink.flush());
  }
  return fits;
}

}  // namespace hermitfs::history
