#include "remotesync/rescue.h"

#include <atomic>
#include <deque>

#include "remotesync/rescue_receiver.h"
#include "wire/seed_messages.h"

namespace hermitfs {
namespace {

// The agent may hash a whole unchanged tree before it has anything to send.
constexpr Clock::duration kRescueDeadline = 12h;
// Replies may be 16 times the size that an honest agent sends, and wait here in memory.
constexpr size_t kMaxRescueBatches = 24;

Result<RescueReport> download_rescue(Link& link, const sync::Manifest& base,
                                     const RescueOptions& options) {
  static std::atomic<uint64_t> rescues = 0;
  const uint64_t id = ++rescues;
  const uint64_t connection = TRY(link.connect());
  TRY(link.call(msg::Barrier{}));
  const auto root = link.pin(false);
  if (root.code() == ENOENT) return RescueReport{};
  if (!root) return root.error();
  TRY(link.call(msg::BeginRescue{.rescue = id, .without_repository = options.without_repository},
                {.connection = connection}));

  // The replies can be ignored: a path that the agent never heard of is saved.
  for (auto first = base.begin(); first != base.end();) {
    const auto last = std::ranges::next(first, sync::kManifestBatchSize, base.end());
    TRY(link.send(msg::ExtendManifest{.rescue = id, .entries = {std::exchange(first, last), last}},
                  [](auto) {}, {.connection = connection, .bulk = true}));
  }

  RescueReceiver receiver(options, root->path);
  for (std::deque<Future<std::vector<sync::Delta>>> batches;; batches.pop_front()) {
    TRY(InterruptScope::check());
    while (batches.empty() || (batches.size() < kMaxRescueBatches && !batches.front().ready())) {
      Permit credit = TRY(link.reserve(kPieceSize));
      batches.push_back(link.start(msg::ReadRescue{.rescue = id},
                                   {std::move(credit), connection, kRescueDeadline}));
    }
    std::vector<sync::Delta> batch = TRY(batches.front().take());
    if (batch.empty()) return receiver.finish();
    TRY(receiver.apply(std::move(batch)));
  }
}

}  // namespace

Result<RescueReport> rescue(Link& link, const sync::Manifest& base, const RescueOptions& options) {
  const Permit held = link.hold();
  return download_rescue(link, base, options).within("cannot save the sandbox's work");
}

}  // namespace hermitfs
