// The input is short messages of a sync, each behind a kind and a length byte. What they say of
// either side goes into a Ledger, and no plan made from it may replace an edit of the host's.

#include <cstdlib>

#include "agent/sync_messages.h"
#include "base/codec.h"
#include "sync/reconcile.h"

namespace hermitfs::sync {
namespace {

void observe_report(Ledger& ledger, Role role, const Report& report) {
  for (const Finding& finding : report.findings)
    if (!finding.path.is_root()) ledger.observe(role, finding.path, finding.node);
}

void check_plan(Ledger& ledger) {
  const Plan plan = reconcile(ledger, {});
  for (const auto& changes : {plan.additions.host, removals_from_host(plan.host_removals, false)})
    for (const Change& change : changes)
      if (!change.expected.absent() && !change.expected.is_empty_file() &&
          ledger.at(change.path).content_changed(Role::kHost))
        std::abort();
  for (const Ledger::Line* line : plan.agreed) {
    ledger.agree(line->first, {.nodes = line->second.now});
    ledger.close(*line);
  }
}

void check_spans(const Chunks& chunks) {
  constexpr uint64_t kSize = 100;
  uint64_t covered = 0;
  for (const Span& span : plan_spans(chunks, chunks, kSize)) covered += span.length;
  if (covered != kSize) std::abort();
}

void take_message(Ledger& ledger, unsigned kind, std::string_view payload) {
  switch (kind % 7) {
    case 0:
      if (const auto news = decode<msg::SyncNews>(payload))
        observe_report(ledger, Role::kSandbox, news->report);
      break;
    case 1:
      if (const auto opened = decode<msg::SyncOpened>(payload))
        observe_report(ledger, Role::kSandbox, opened->report);
      break;
    case 2:
      if (const auto report = decode<Report>(payload)) observe_report(ledger, Role::kHost, *report);
      break;
    case 3:
      if (const auto chunks = decode<Chunks>(payload)) check_spans(*chunks);
      break;
    case 4:
      if (const auto facts = decode<msg::SyncFacts>(payload))
        std::ignore = facts->lineage.overlaps(facts->lineage);
      break;
    case 5:
      std::ignore = decode<Contents>(payload);
      break;
    default:
      check_plan(ledger);
  }
}

}  // namespace
}  // namespace hermitfs::sync

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hermitfs::sync;
  Ledger ledger;
  for (std::string_view rest(reinterpret_cast<const char*>(data), size); rest.size() >= 2;) {
    const std::string_view payload = rest.substr(2, static_cast<uint8_t>(rest[1]));
    take_message(ledger, static_cast<uint8_t>(rest[0]), payload);
    rest.remove_prefix(2 + payload.size());
  }
  check_plan(ledger);
  return 0;
}
