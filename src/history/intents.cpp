#include "history/intents.h"

#include <vector>

namespace hermitfs::history {
namespace {

struct Intent {
  RelPath path;
  Node wanted;
  HERMITFS_FIELDS(path, wanted)
};

struct Intents {
  int64_t step = 0;
  StepInfo info;
  bool from_host = false;
  std::vector<Intent> changes;
  HERMITFS_FIELDS(step, info, from_host, changes)
};

}  // namespace

Status store_intents(History& history, const OpenStep& step, Paths::Origin origin,
                     const Nodes& wanted) {
  Intents intents{step.id, step.info, origin == Paths::Origin::kHost};
  for (const auto& [path, node] : wanted) intents.changes.push_back({path, node});
  return history.set_annex(History::Annex::kIntents, intents);
}

Status forget_intents(History& history) {
  return history.set_annex(History::Annex::kIntents, Intents());
}

Status record_intended(History& history, const Nodes& updates, const OpenStep* open) {
  const Intents intents = TRY(history.annex<Intents>(History::Annex::kIntents));
  if (intents.changes.empty()) return {};
  Nodes made;
  for (const auto& [path, wanted] : intents.changes)
    if (const auto found = updates.find(path);
        found != updates.end() && same_version(found->second, wanted))
      made.insert(*found);
  return history.tables().transact([&]() -> Status {
    OpenStep rest;
    rest.info = intents.info;
    const bool is_open = open != nullptr && open->id == intents.step;
    TRY(history.paths().observe(made,
                                intents.from_host ? Paths::Origin::kHost : Paths::Origin::kSandbox,
                                is_open ? open : &rest));
    TRY(history.close(rest));
    return forget_intents(history);
  });
}

}  // namespace hermitfs::history
