#include "history/store.h"

#include <zstd.h>

#include <algorithm>
#include <bit>
#include <ctime>

#include "base/crypto.h"
#include "base/interrupt.h"
#include "sync/side.h"

namespace hermitfs::history {
namespace {

// An edit of one line stores about one chunk, and a large file has few enough of them.
constexpr uint64_t kMinAverageChunk = 8 << 10;
constexpr uint64_t kMaxAverageChunk = 256 << 10;
constexpr uint64_t kLongestChunk = 4 * kMaxAverageChunk;
constexpr uint64_t kChunksPerFile = 64;
// Other threads wait for a batch's transaction.
constexpr uint64_t kBatchLimit = 256 << 10;
constexpr uint64_t kRowBytes = 128;
constexpr int kCompressionLevel = 1;
// An unfinished content has no key, and its `used` is the time of its latest piece.
constexpr int64_t kAbandonedAfterSeconds = 600;

struct ContentKey {
  uint64_t size = 0;
  Digest digest;
  HERMITFS_FIELDS(size, digest)
};

std::string key_of(const Node& node) { return encode(ContentKey{node.size, node.digest}); }

Result<std::string> unpack_chunk(std::string_view packed, std::string_view sha256_digest) {
  const uint64_t length = ZSTD_getFrameContentSize(packed.data(), packed.size());
  std::string bytes(length <= kLongestChunk ? length : 0, '\0');
  if (ZSTD_decompress(bytes.data(), bytes.size(), packed.data(), packed.size()) != length ||
      sha256(bytes) != sha256_digest)
    return Error{kDamaged, "the copy that the history kept of it is damaged"};
  return bytes;
}

}  // namespace

Result<std::vector<StoredContent>> Store::select(const char* sql, Tables::Values values) {
  std::vector<StoredContent> found;
  TRY(tables_.query(sql, values, [&](const Tables::Row& row) -> Status {
    const ContentKey key = TRY(tables_.record_in<ContentKey>(row, 1));
    RelPath path = TRY(tables_.path_in(row, 2));
    found.push_back({row.number(0),
                     {std::move(path), row.number(3) != 0, row.number(4) != 0, row.number(5)},
                     key.size,
                     key.digest});
    return {};
  }));
  return found;
}

Result<std::optional<StoredContent>> Store::find(const RelPath& path, const Node& node) {
  std::vector<StoredContent> found =
      TRY(select("SELECT * FROM contents WHERE key = ? AND path = ?", {key_of(node), path.str()}));
  if (found.empty()) return std::nullopt;
  return std::move(found.front());
}

Result<ContentId> Store::find_anywhere(const RelPath& path, const Node& node) {
  if (const std::optional<StoredContent> here = TRY(find(path, node))) return here->id;
  return tables_.number("SELECT id FROM contents WHERE key = ? LIMIT 1", {key_of(node)});
}

Result<bool> Store::share(const ContentLabel& label, const Node& node) {
  ContentId other = TRY(find_anywhere(label.path, node));
  if (other == 0) return false;
  TRY(tables_.transact([&]() -> Status {
    if (const std::optional<StoredContent> here = TRY(find(label.path, node)))
      return relabel(here->id, label.own, label.used);
    other = TRY(find_anywhere(label.path, node));
    if (other == 0) return {};
    const ContentId id =
        TRY(tables_.insert("INSERT INTO contents VALUES (NULL, ?, ?, 0, ?, ?)",
                           {key_of(node), label.path.str(), label.own, label.used}));
    return tables_.run(
        "INSERT INTO pieces SELECT ?, start, length, chunk FROM pieces WHERE content = ?",
        {id, other});
  }));
  return other != 0;
}

Status Store::relabel(ContentId id, bool own, int64_t used) {
  return tables_.run("UPDATE contents SET own = max(own, ?), used = max(used, ?) WHERE id = ?",
                     {own, used, id});
}

Result<std::vector<StoredContent>> Store::list() {
  return select("SELECT * FROM contents WHERE key IS NOT NULL ORDER BY used, id", {});
}

Status Store::erase(ContentId id) {
  return tables_.transact([&]() -> Status {
    TRY(tables_.run(
        "DELETE FROM chunks WHERE id IN (SELECT chunk FROM pieces WHERE content = ?1) AND NOT "
        "EXISTS (SELECT 1 FROM pieces WHERE chunk = chunks.id AND content != ?1)",
        {id}));
    TRY(tables_.run("DELETE FROM pieces WHERE content = ?", {id}));
    return tables_.run("DELETE FROM contents WHERE id = ?", {id});
  });
}

Status Store::erase_abandoned() {
  const int64_t before = std::time(nullptr) - kAbandonedAfterSeconds;
  while (const ContentId id = TRY(
             tables_.number("SELECT id FROM contents WHERE key IS NULL AND used < ?", {before})))
    TRY(erase(id));
  return {};
}

Status Store::check() {
  size_t damaged = 0;
  TRY(tables_.query("SELECT data, sha256 FROM chunks", {}, [&](const Tables::Row& row) {
    damaged += unpack_chunk(row.bytes(0), row.bytes(1)) ? 0 : 1;
    return InterruptScope::check();
  }));
  if (damaged == 0) return {};
  return Error{kDamaged, "some of the versions that it keeps are damaged"};
}

Status ContentReader::load(uint64_t offset) {
  if (offset >= start_ && offset < start_ + chunk_.size()) return {};
  chunk_.clear();
  start_ = UINT64_MAX;
  std::string packed;
  std::string sha256_digest;
  TRY(tables_.query(
      "SELECT start, data, sha256 FROM pieces JOIN chunks ON id = chunk WHERE content = ?1 AND "
      "start > ?2 - ?3 AND start + length > ?2 ORDER BY start LIMIT 1",
      {id_, static_cast<int64_t>(offset), static_cast<int64_t>(kLongestChunk)},
      [&](const Tables::Row& row) {
        start_ = row.number(0);
        packed = row.bytes(1);
        sha256_digest = row.bytes(2);
        return Status();
      }));
  if (start_ != UINT64_MAX) chunk_ = TRY(unpack_chunk(packed, sha256_digest));
  return {};
}

Status ContentReader::for_each(uint64_t offset, uint64_t length, const BlockSink& on_block,
                               const HoleSink& on_hole) {
  for (const uint64_t end = offset + length; offset < end;) {
    TRY(InterruptScope::check());
    TRY(load(offset));
    const bool is_hole = start_ > offset;
    const uint64_t count = std::min(end, is_hole ? start_ : start_ + chunk_.size()) - offset;
    TRY(is_hole ? on_hole(count)
                : on_block(std::string_view(chunk_).substr(offset - start_, count)));
    offset += count;
  }
  return {};
}

Result<std::string> ContentReader::read(uint64_t offset, uint64_t length) {
  std::string bytes;
  TRY(for_each(
      offset, length, [&](std::string_view block) { return bytes.append(block), Status(); },
      [&](uint64_t hole) { return bytes.append(hole, '\0'), Status(); }));
  return bytes;
}

Result<sync::Chunks> ContentReader::layout(uint64_t length) {
  sync::Chunks chunks;
  uint64_t offset = 0;
  const auto extend = [&](uint64_t end, bool is_hole) {
    if (end <= offset) return;
    if (chunks.list.empty() || chunks.list.back().is_hole != is_hole)
      chunks.list.push_back({.is_hole = is_hole});
    chunks.list.back().length += end - std::exchange(offset, end);
  };
  TRY(tables_.query("SELECT start, start + length FROM pieces WHERE content = ? ORDER BY start",
                    {id_}, [&](const Tables::Row& row) {
                      extend(row.number(0), true);
                      extend(row.number(1), false);
                      return Status();
                    }));
  extend(length, true);
  return chunks;
}

ContentWriter::ContentWriter(Store& store, MakeRoom make_room)
    : store_(store),
      make_room_(std::move(make_room)),
      compressor_(ZSTD_createCCtx(), ZSTD_freeCCtx) {}

ContentWriter::~ContentWriter() { discard(); }

void ContentWriter::discard() {
  if (!is_writing()) return;
  if (batch_.back().id != 0) std::ignore = store_.erase(batch_.back().id);
  batch_.pop_back();
}

void ContentWriter::begin(ContentLabel label, uint64_t size) {
  discard();
  batch_bytes_ += kRowBytes + label.path.str().size();
  packed_bytes_ += kRowBytes + 2 * label.path.str().size();
  batch_.push_back({std::move(label)});
  cuts_ = {};
  chunker_.emplace(
      std::clamp(std::bit_ceil(size / kChunksPerFile), kMinAverageChunk, kMaxAverageChunk), cuts_);
  is_large_ = size > 2 * kMinAverageChunk;
  hasher_ = Hasher();
  offset_ = 0;
  uncut_.clear();
}

Status ContentWriter::add(std::string_view bytes) {
  if (!is_writing()) return sync::changed_meanwhile();
  hasher_.add(bytes);
  uncut_ += bytes;
  chunker_->add(bytes);
  return take_chunks();
}

Status ContentWriter::add_hole(uint64_t length) {
  if (!is_writing()) return sync::changed_meanwhile();
  hasher_.add_zeros(length);
  chunker_->cut();
  TRY(take_chunks());
  offset_ += length;
  return {};
}

Status ContentWriter::end(const Node& node) {
  TRY(add_hole(0));
  if (offset_ != node.size || hasher_.digest() != node.digest) {
    discard();
    return sync::changed_meanwhile();
  }
  batch_.back().whole = node;
  return batch_bytes_ < kBatchLimit ? Status() : flush();
}

Status ContentWriter::take_chunks() {
  size_t taken = 0;
  for (const sync::Chunk& chunk : std::exchange(cuts_.list, {})) {
    TRY(add_piece(uncut_.substr(taken, chunk.length)));
    taken += chunk.length;
  }
  uncut_.erase(0, taken);
  return {};
}

Status ContentWriter::add_piece(std::string bytes) {
  Piece piece{.start = offset_, .bytes = std::move(bytes)};
  offset_ += piece.bytes.size();
  if (is_all_zeros(piece.bytes)) return {};
  piece.sha256 = sha256(piece.bytes);
  // Most chunks of a large file are those of its last version, and need no compressing.
  const bool is_known = is_large_ && TRY(store_.tables().number(
                                         "SELECT id FROM chunks WHERE sha256 = ?", {piece.sha256}));
  if (!is_known) piece.packed = pack(piece.bytes);
  batch_bytes_ += piece.bytes.size();
  packed_bytes_ += kRowBytes + piece.packed.size();
  batch_.back().pieces.push_back(std::move(piece));
  return batch_bytes_ < kBatchLimit ? Status() : flush();
}

std::string ContentWriter::pack(std::string_view bytes) {
  std::string packed(ZSTD_compressBound(bytes.size()), '\0');
  packed.resize(ZSTD_compressCCtx(compressor_.get(), packed.data(), packed.size(), bytes.data(),
                                  bytes.size(), kCompressionLevel));
  return packed;
}

Status ContentWriter::flush() {
  if (batch_.empty()) return {};
  ContentId latest = 0;
  Status stored = make_room_(packed_bytes_);
  if (stored)
    stored = store_.tables().transact([&]() -> Status {
      for (Unstored& content : batch_) latest = TRY(store(content));
      return {};
    });
  // Only the first can have been stored in part.
  if (!stored && batch_.front().id != 0) std::ignore = store_.erase(batch_.front().id);
  std::vector<Unstored> rest;
  if (stored && is_writing()) rest.push_back({std::move(batch_.back().label), latest});
  batch_ = std::move(rest);
  batch_bytes_ = packed_bytes_ = 0;
  return stored;
}

Result<ContentId> ContentWriter::store(Unstored& content) {
  Tables& tables = store_.tables();
  const int64_t now = std::time(nullptr);
  ContentId id = content.id;
  if (id == 0) {
    id = TRY(tables.insert("INSERT INTO contents VALUES (NULL, NULL, ?, 0, 0, ?)",
                           {content.label.path.str(), now}));
  } else {
    TRY(tables.run("UPDATE contents SET used = ? WHERE id = ?", {now, id}));
    const int64_t rows = TRY(tables.number("SELECT changes()"));
    if (rows == 0) return Error{ETIMEDOUT, "its content took too long to arrive"};
  }
  for (Piece& piece : content.pieces) {
    int64_t chunk = TRY(tables.number("SELECT id FROM chunks WHERE sha256 = ?", {piece.sha256}));
    if (chunk == 0 && piece.packed.empty()) piece.packed = pack(piece.bytes);
    if (chunk == 0)
      chunk = TRY(
          tables.insert("INSERT INTO chunks VALUES (NULL, ?, ?)", {piece.sha256, piece.packed}));
    TRY(tables.run(
        "INSERT INTO pieces VALUES (?, ?, ?, ?)",
        {id, static_cast<int64_t>(piece.start), static_cast<int64_t>(piece.bytes.size()), chunk}));
  }
  if (content.whole) TRY(publish(id, content));
  return id;
}

Status ContentWriter::publish(ContentId id, const Unstored& content) {
  ContentLabel label = content.label;
  if (const std::optional<StoredContent> rival = TRY(store_.find(label.path, *content.whole))) {
    if (rival->label.from_host || !label.from_host) {
      TRY(store_.relabel(rival->id, label.own, label.used));
      return store_.erase(id);
    }
    label.own |= rival->label.own;
    label.used = std::max(label.used, rival->label.used);
    TRY(store_.erase(rival->id));
  }
  return store_.tables().run(
      "UPDATE contents SET key = ?, from_host = ?, own = ?, used = ? WHERE id = ?",
      {key_of(*content.whole), label.from_host, label.own, label.used, id});
}

}  // namespace hermitfs::history
