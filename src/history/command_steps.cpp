#include "history/command_steps.h"

#include <algorithm>
#include <utility>

namespace hermitfs::history {
namespace {

constexpr size_t kMaxCommandBytes = 4096;

// Cut short, and without the values that `env NAME=VALUE` would show. Every NAME=VALUE after `env`
// counts, since its options, such as `-u NAME`, cannot be told from its command here.
std::vector<std::string> words_to_keep(const std::vector<std::string>& words) {
  std::vector<std::string> kept;
  size_t bytes = 0;
  bool sets_variables = false;
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    const bool is_value = sets_variables && equals != word.npos;
    sets_variables |= word == "env" || word.ends_with("/env");
    const std::string shown = is_value ? word.substr(0, equals) + "=..." : word;
    if (bytes + shown.size() > kMaxCommandBytes) {
      kept.push_back(shown.substr(0, kMaxCommandBytes - bytes) + "...");
      break;
    }
    bytes = std::min(kMaxCommandBytes, bytes + shown.size() + 1);
    kept.push_back(shown);
  }
  return kept;
}

}  // namespace

Status CommandSteps::begin(uint64_t id, const std::vector<std::string>& words, OpenStep& step) {
  const Status was_cut = cut(step);
  running_[id] = {words_to_keep(words), history_.steps().latest_number().value_or(INT64_MAX)};
  return was_cut;
}

Status CommandSteps::end(uint64_t id, const std::vector<std::string>& words,
                         std::optional<int> status, OpenStep& step) {
  if (id == kEarlierJob && unmounted_ != 0) return end_earlier_job(words, status, step);
  const auto began = running_.extract(id);
  const std::optional<int64_t> since = began ? std::optional(began.mapped().since) : std::nullopt;
  step.info = {
      .kind = StepKind::kCommand, .words = words_to_keep(words), .status = status, .since = since};
  const int64_t number = TRY(close(step));
  if (!began || (number == 0 && began.mapped().latest_part == 0)) return {};

  // Any step since its start may hold its work, so an undo of the latest must reach back that far.
  for (auto& [other, command] : running_) command.since = std::min(command.since, *since);
  if (number != 0) return {};
  TRY(history_.steps().amend(began.mapped().latest_part, [&](StepInfo& info) {
    info.status = status;
    info.since = since;
  }));
  return history_.steps().amend(
      latest_, [&](StepInfo& info) { info.since = std::min(*since, info.since.value_or(*since)); });
}

// What it did while nothing was mounted has become a step before its end was heard of.
Status CommandSteps::end_earlier_job(const std::vector<std::string>& words,
                                     std::optional<int> status, OpenStep& step) {
  TRY(history_.steps().amend(std::exchange(unmounted_, 0), [&](StepInfo& info) {
    info.kind = StepKind::kCommand;
    info.words = words_to_keep(words);
    info.status = status;
  }));
  return is_idle() ? end(kJob, words, status, step) : cut(step);
}

Status CommandSteps::cut(OpenStep& step) {
  Running* const command = running_.empty() ? nullptr : &running_.rbegin()->second;
  if (command != nullptr) step.info = {.kind = StepKind::kCommand, .words = command->words};
  const int64_t number = TRY(close(step));
  if (number != 0 && command != nullptr) command->latest_part = number;
  return {};
}

Result<int64_t> CommandSteps::close(OpenStep& step) {
  Result<int64_t> number = history_.close(step);
  if (latest_ == 0 && step.info.kind == StepKind::kSync) unmounted_ = number.value_or(0);
  step.info = {};
  latest_ = std::max(latest_, number.value_or(0));
  return number;
}

}  // namespace hermitfs::history
