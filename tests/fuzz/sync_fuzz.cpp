// The input is short messages of a sync, each behind a kind and a length byte. What they say of
// either side goes into a SyncState, and no plan made from it may replace an edit of the host's.

#include <cstdlib>

#include "base/codec.h"
#include "sync/reconcile.h"
#include "wire/sync_messages.h"

namespace hermitfs::sync {
namespace {

void observe_report(SyncState& sync_state, Role role, const Report& report) {
  for (const Update& update : report.updates)
    if (!update.path.is_root()) sync_state.observe(role, update.path, update.node);
}

void check_plan(SyncState& sync_state) {
  const Plan plan = reconcile(sync_state, {});
  for (const auto& changes : {plan.additions.host, removals_from_host(plan.host_removals)})
    for (const Change& change : changes)
      if (!change.expected.absent() && !change.expected.is_empty_file() &&
          sync_state.at(change.path).content_changed(Role::kHost))
        std::abort();
  for (const Row* row : plan.no_change) {
    sync_state.set_base(row->first, {.nodes = row->second.now});
    sync_state.mark_clean(*row);
  }
}

void check_spans(const Chunks& chunks) {
  constexpr uint64_t kSize = 100;
  uint64_t covered = 0;
  for (const Span& span : plan_spans(chunks, chunks, kSize)) covered += span.length;
  if (covered != kSize) std::abort();
}

void take_message(SyncState& sync_state, unsigned kind, std::string_view payload) {
  switch (kind % 7) {
    case 0:
      if (const auto news = decode<msg::SyncUpdates>(payload))
        observe_report(sync_state, Role::kSandbox, news->report);
      break;
    case 1:
      if (const auto opened = decode<msg::SyncOpened>(payload))
        observe_report(sync_state, Role::kSandbox, opened->report);
      break;
    case 2:
      if (const auto report = decode<Report>(payload))
        observe_report(sync_state, Role::kHost, *report);
      break;
    case 3:
      if (const auto chunks = decode<Chunks>(payload)) check_spans(*chunks);
      break;
    case 4:
      if (const auto facts = decode<msg::SyncFacts>(payload))
        std::ignore = facts->location.overlaps(facts->location);
      break;
    case 5:
      std::ignore = decode<ExtentData>(payload);
      break;
    default:
      check_plan(sync_state);
  }
}

}  // namespace
}  // namespace hermitfs::sync

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hermitfs::sync;
  SyncState sync_state;
  for (std::string_view rest(reinterpret_cast<const char*>(data), size); rest.size() >= 2;) {
    const std::string_view payload = rest.substr(2, static_cast<uint8_t>(rest[1]));
    take_message(sync_state, static_cast<uint8_t>(rest[0]), payload);
    rest.remove_prefix(2 + payload.size());
  }
  check_plan(sync_state);
  return 0;
}
