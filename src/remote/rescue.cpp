#include "remote/rescue.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <deque>

#include "base/damage.h"
#include "base/io.h"
#include "base/text.h"
#include "remote/rescue_receiver.h"

namespace hermitfs {
namespace {

// One batch may have to hash a very large file.
constexpr Clock::duration kRescueDeadline = 30min;
// Replies may be 16 times the size that an honest agent sends, and wait here in memory.
constexpr size_t kMaxRescueBatches = 24;

// It goes beside the archive, since its own folder may be about to be removed with the sandbox.
Status set_aside_damaged_manifest(const RescueOptions& options) {
  const std::filesystem::path manifest = options.manifest_path;
  if (!ManifestReader::is_damaged(manifest)) return {};
  const std::string aside = damaged_path(
      std::filesystem::path(options.archive_path).replace_filename(manifest.filename()));
  TRY(check_call(::rename(manifest.c_str(), aside.c_str()),
                 "cannot set aside the damaged " + printable(manifest.native())));
  spdlog::warn(
      "the list of what was seeded is damaged, so every file is saved; it is set aside as {}",
      printable(aside));
  return {};
}

class RescueDownload {
 public:
  RescueDownload(Link& link, uint64_t connection) : link_(link), connection_(connection) {}

  Result<RescueReport> run(const RescueOptions& options) {
    TRY(link_.call(msg::Barrier{}));
    const auto root = link_.pin(false);
    if (root.code() == ENOENT) return RescueReport{};
    if (!root) return root.error();
    TRY(link_.call(msg::BeginRescue{id_}, {.connection = connection_}));

    TRY(set_aside_damaged_manifest(options));
    const ManifestReader seeded(options.manifest_path);
    if (options.seeded_from.empty()) {
      TRY(tell_seeded(seeded, nullptr));
    } else if (const auto source = PinnedTree::pin(options.seeded_from)) {
      TRY(tell_seeded(seeded, source->get()));
      // These are about to become the only copies.
      const UniqueFd folder = TRY((*source)->open_fd({}, O_RDONLY | O_DIRECTORY));
      TRY(flush_filesystem(folder.get()));
    }
    RescueReceiver receiver(options, seeded, root->path);
    TRY(receive(receiver));
    return receiver.finish();
  }

 private:
  static uint64_t new_id() {
    static std::atomic<uint64_t> last = 0;
    return ++last;
  }

  Result<SendOptions> bulk() {
    TRY(InterruptScope::check());
    return SendOptions{TRY(link_.reserve(kPieceSize)), connection_, kRescueDeadline};
  }

  // The replies can be ignored: a path that the agent never heard of is saved.
  Status tell_seeded(ManifestReader seeded, PinnedTree* source) {
    constexpr size_t kPerRequest = kPieceSize / 48;
    while (seeded.peek() != nullptr) {
      msg::SeededPaths request{id_};
      for (; request.paths.size() < kPerRequest && seeded.peek() != nullptr; seeded.pop()) {
        const ManifestEntry& entry = *seeded.peek();
        TRY(InterruptScope::check());
        if (source != nullptr && !has_copy_of(*source, entry)) continue;
        request.paths.push_back(
            {Fingerprint::identity_of(entry.path, entry.mode, entry.size), entry.data});
      }
      TRY(link_.send(
          request, [](auto) {}, TRY(bulk())));
    }
    return {};
  }

  Status receive(RescueReceiver& receiver) {
    std::deque<Future<msg::Rescued>> batches;
    for (;;) {
      while (batches.empty() || (batches.size() < kMaxRescueBatches && !batches.front().ready()))
        batches.push_back(link_.start(msg::NextRescued{id_}, TRY(bulk())));
      const msg::Rescued batch = TRY(batches.front().take());
      batches.pop_front();
      if (batch.pieces.empty()) return {};
      for (const Piece& piece : batch.pieces) TRY(receiver.add(piece));
    }
  }

  Link& link_;
  const uint64_t connection_;
  const uint64_t id_ = new_id();
};

}  // namespace

Result<RescueReport> rescue(Link& link, const RescueOptions& options) {
  const Lease held = link.hold();
  auto report = RescueDownload(link, TRY(link.connect())).run(options);
  return report ? report : report.error().within("cannot save the sandbox's work");
}

}  // namespace hermitfs
