// The input is a path, a newline, and a .hermitignore, which is read as a .gitignore too.

#include <cstdint>
#include <cstdlib>

#include "policy/rules.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hermitfs;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const size_t newline = input.find('\n');
  const auto path = RelPath::parse(std::string(input.substr(0, newline)));
  const std::string text(input.substr(newline + 1));
  if (const auto patterns = IgnorePatterns::parse(text, IgnorePatterns::Dialect::kGit);
      patterns && path)
    std::ignore = patterns->match(FoldedPath(path->str(), false).names(), true);
  const auto rules = Rules::compile({text});
  if (!path || !rules) return 0;

  const Verdict verdict = rules->judge(*path, Rules::EntryType::kFile);
  const Verdict above = rules->judge(path->parent(), Rules::EntryType::kFolder);
  const bool order_is_irrelevant = rules->judge(*path, Rules::EntryType::kFile) == verdict;
  const Verdict by_default = Rules().judge(*path, Rules::EntryType::kFile);
  const bool can_be_lifted =
      by_default.crossing != Crossing::kProtected && by_default.reason != Reason::kRepository;
  if (!order_is_irrelevant || verdict.crossing < above.crossing ||
      (verdict.comes_down() && !can_be_lifted))
    std::abort();

  // The line that is offered lifts the rule that it is offered for.
  const LeftOut left = explain(*path, verdict);
  const auto mended = Rules::compile({text + "\n" + left.allow});
  if (!left.allow.empty() && mended && mended->judge(*path, Rules::EntryType::kFile) == verdict)
    std::abort();
  std::ignore = rules->judge_link(*path, text);
  return 0;
}
