#include "daemon/write_behind_mode.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/text.h"
#include "remotefs/write_behind.h"
#include "sandbox/undelivered.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxRefusalsNamed = 10;

}  // namespace

Status WriteBehindMode::start(RemoteTree& tree, const Sandbox& sandbox, const FileId& root,
                              ProgressSink& user) {
  tree_ = &tree;
  const bool wanted = *sandbox.settings().write_behind && !*sandbox.settings().read_only;
  if (!wanted && !ChangeJournal::holds_changes(sandbox.state_folder())) return {};
  Result<ChangeJournal> journal = ChangeJournal::open(sandbox.state_folder(), root);
  if (journal.code() == EWOULDBLOCK) {
    TRY(await_ending_mounts(sandbox.record(), [&](const std::string& text) { user.notice(text); }));
    journal = ChangeJournal::open(sandbox.state_folder(), root);
  }
  if (journal.code() == EWOULDBLOCK) {
    if (!wanted) return {};
    problem_ = "another mount of this sandbox has write-behind, so changes on this one wait";
    user.notice(problem_);
    return {};
  }
  if (!journal) return journal.error().within("cannot open the write-behind journal");

  problem_ = journal->damage();
  if (!problem_.empty()) user.notice(problem_);
  if (journal->outstanding() > 0)
    user.notice(fmt::format("delivering {} changes that the previous mount has left",
                            journal->outstanding()));
  const std::string copies = TRY(refused_folder(sandbox.record()));
  behind_ = &tree.start_write_behind(std::move(*journal), wanted, copies);
  is_on_ = wanted;
  TRY(behind_->drain());
  report(user);
  return {};
}

Status WriteBehindMode::before_command(ProgressSink& caller) {
  if (behind_ == nullptr) return {};
  TRY(behind_->drain());
  if (!behind_->take_new_refusals()) return {};
  report(caller);
  return Error{EIO,
               "the command was not run, since the sandbox lacks those changes; run it again to go "
               "on without them"};
}

Status WriteBehindMode::before_sync(const ctl::Sync& request, ProgressSink& caller) {
  if (behind_ == nullptr) return {};
  TRY(behind_->drain());
  const std::vector<WriteBehind::Refusal> before = behind_->report().refused;
  if (before.empty()) return {};
  const std::string which =
      printable(before.front().path.str()) +
      (before.size() > 1 ? fmt::format(" and {} more", before.size() - 1) : "");
  if (request.discard_refused) {
    const std::string copies = TRY(behind_->discard_refused());
    caller.notice(fmt::format("gave up the refused changes to {}{}", which,
                              copies.empty() ? "" : "; their files stay in " + printable(copies)));
    return {};
  }
  TRY(behind_->retry_refused());
  if (behind_->report().refused.empty())
    caller.notice("delivered the changes to " + which + ", which the sandbox had refused");
  return {};
}

bool WriteBehindMode::report(ProgressSink& user) {
  if (behind_ == nullptr) return false;
  const Status drained = behind_->drain();
  const WriteBehind::Report now = behind_->report();
  const std::string copies =
      now.copies_folder.empty() ? "" : ", as files in " + printable(now.copies_folder);
  if (!drained && now.outstanding > 0)
    user.notice(
        fmt::format("{} changes are not known to be in the sandbox ({}); the host keeps "
                    "them{}, and this mount or the next delivers them",
                    now.outstanding, drained.error().message, copies));
  if (now.refused.empty()) return !drained && now.outstanding > 0;
  std::ignore = behind_->take_new_refusals();
  for (size_t i = 0; i < now.refused.size() && i < kMaxRefusalsNamed; ++i)
    user.notice(fmt::format("the sandbox refused a change to {}: {}",
                            printable(now.refused[i].path.str()), now.refused[i].reason));
  if (now.refused.size() > kMaxRefusalsNamed)
    user.notice(fmt::format("{} paths in all; `hermitfs status` names each", now.refused.size()));
  if (!now.problem.empty()) user.notice(now.problem);
  user.notice(fmt::format(
      "the host keeps what was refused{}; `hermitfs sync` tries again, and `hermitfs sync "
      "--discard-refused` gives it up",
      copies));
  return true;
}

bool WriteBehindMode::finish(ProgressSink& user) {
  if (behind_ != nullptr) behind_->finish();
  return report(user);
}

void WriteBehindMode::add_status(nlohmann::json& report) const {
  const WriteBehind::Report now = behind_ != nullptr ? behind_->report() : WriteBehind::Report{};
  nlohmann::json refused = nlohmann::json::array();
  for (const WriteBehind::Refusal& refusal : now.refused)
    refused.push_back({{"path", printable(refusal.path.str())}, {"reason", refusal.reason}});
  report["write_behind"] = {{"on", is_on_},
                            {"outstanding", now.outstanding},
                            {"refused", refused},
                            {"copies", text_or_null(now.copies_folder)},
                            {"problem", now.problem.empty() ? problem_ : now.problem},
                            {"slow_burst", is_on_ ? 0 : tree_->longest_slow_burst()}};
}

}  // namespace hermitfs
