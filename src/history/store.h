#pragma once

// The bytes of files and symlinks. A content is cut into chunks, each compressed and stored once
// under its SHA-256. Contents are found by path and sync's digest, which the sandbox could forge.
// So what was read on the host always takes the place of what the sandbox sent.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/blocks.h"
#include "history/tables.h"
#include "history/version.h"
#include "sync/chunks.h"

struct ZSTD_CCtx_s;

namespace hermitfs::history {

using ContentId = int64_t;

struct ContentLabel {
  RelPath path;
  bool from_host = false;  // it was read from the host's disk
  bool own = false;        // the host made this version
  int64_t used = 0;        // the number of the latest step that needed it
};

struct StoredContent {
  ContentId id = 0;
  ContentLabel label;
  uint64_t size = 0;
  Digest digest;

  bool is(const Node& node) const {
    return node.has_content() && node.size == size && node.digest == digest;
  }
};

// Thread-safe.
class Store {
 public:
  explicit Store(Tables& tables) : tables_(tables) {}

  Result<std::optional<StoredContent>> find(const RelPath& path, const Node& node);
  // As find(), or else the same content under another path. 0 if there is none.
  Result<ContentId> find_anywhere(const RelPath& path, const Node& node);
  // Files another path's content under `label` too. False if no path has it.
  Result<bool> share(const ContentLabel& label, const Node& node);
  Status relabel(ContentId id, bool own, int64_t used);
  Result<std::vector<StoredContent>> list();
  Status erase(ContentId id);
  // Erases what killed writers left unfinished.
  Status erase_abandoned();
  // Reads every chunk. kDamaged if one does not match its SHA-256.
  Status check();

  Tables& tables() const { return tables_; }

 private:
  Result<std::vector<StoredContent>> select(const char* sql, Tables::Values values);

  Tables& tables_;
};

class ContentReader {
 public:
  ContentReader(Store& store, ContentId id) : tables_(store.tables()), id_(id) {}

  // Holes read as zeros, and so does a content that has been erased: check the digest.
  Result<std::string> read(uint64_t offset, uint64_t length);
  Status for_each(uint64_t offset, uint64_t length, const BlockSink& on_block,
                  const HoleSink& on_hole);
  // The content's first `length` bytes as data and holes, without digests.
  Result<sync::Chunks> layout(uint64_t length);

 private:
  // The first chunk that ends after `offset`; an empty one if there is none.
  Status load(uint64_t offset);

  Tables& tables_;
  const ContentId id_;
  uint64_t start_ = 0;  // of chunk_
  std::string chunk_;
};

// Stores contents, one after another. It hashes and compresses without a lock, and commits many
// small contents at once, so call flush() at the end. After an error, those since the last flush
// are not stored, and the next call must be begin().
class ContentWriter {
 public:
  // Is asked before that many bytes are added to the store.
  using MakeRoom = std::function<Status(uint64_t bytes)>;

  ContentWriter(Store& store, MakeRoom make_room);
  ContentWriter(const ContentWriter&) = delete;
  ContentWriter& operator=(const ContentWriter&) = delete;
  ~ContentWriter();

  // Discards a content that was not ended.
  void begin(ContentLabel label, uint64_t size);
  Status add(std::string_view bytes);
  Status add_hole(uint64_t length);
  // sync::kRaced if the bytes are not those of `node`.
  Status end(const Node& node);
  Status flush();

 private:
  struct Piece {
    uint64_t start = 0;
    std::string bytes;
    std::string sha256;
    std::string packed;  // empty if the store seemed to have the chunk
  };
  struct Unstored {
    ContentLabel label;
    ContentId id = 0;  // once a part is stored
    std::vector<Piece> pieces;
    std::optional<Node> whole;  // once it has ended
  };

  bool is_writing() const { return !batch_.empty() && !batch_.back().whole; }
  Status take_chunks();
  Status add_piece(std::string bytes);
  std::string pack(std::string_view bytes);
  Result<ContentId> store(Unstored& content);
  Status publish(ContentId id, const Unstored& content);
  void discard();

  Store& store_;
  const MakeRoom make_room_;
  const std::shared_ptr<ZSTD_CCtx_s> compressor_;
  std::vector<Unstored> batch_;
  uint64_t batch_bytes_ = 0;   // in memory
  uint64_t packed_bytes_ = 0;  // on the disk

  // Of the content that is being written.
  sync::Chunks cuts_;
  std::optional<sync::Chunker> chunker_;
  bool is_large_ = false;
  Hasher hasher_;
  uint64_t offset_ = 0;  // of uncut_
  std::string uncut_;
};

}  // namespace hermitfs::history
