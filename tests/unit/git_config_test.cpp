#include "policy/git_config.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/text.h"
#include "workbench.h"

namespace hermitfs {
namespace {

class GitConfigTest : public testing::Test {
 protected:
  // In the format of `git config --list --null`; nothing if it is rejected.
  static std::optional<std::string> by_us(const std::string& text) {
    std::string list;
    const Status parsed = parse_git_config(text, [&](const GitSetting& setting) -> Status {
      list += setting.key();
      if (setting.value) list.append("\n").append(*setting.value);
      list += '\0';
      return {};
    });
    return parsed ? std::optional(list) : std::nullopt;
  }

  std::optional<std::string> by_git(const std::string& text) {
    bench_.write("config", text);
    const ProgramResult git = bench_.run({"git", "config", "--file", "config", "--list", "--null"});
    return git.status == 0 ? std::optional(git.out) : std::nullopt;
  }

  // From 2.45 on, git keeps a blank inside a value as it is. No key is judged by its blanks.
  static std::optional<std::string> with_plain_blanks(std::optional<std::string> list) {
    if (list)
      std::ranges::replace_if(
          *list, [](char c) { return c == '\t' || c == '\r'; }, ' ');
    return list;
  }

  bool expect_agreement(const std::string& text) {
    const auto ours = by_us(text);
    EXPECT_EQ(with_plain_blanks(ours), with_plain_blanks(by_git(text))) << printable(text);
    return ours.has_value();
  }

  Workbench bench_;
};

TEST_F(GitConfigTest, AgreesWithGitOnKnownTricks) {
  for (const char* text : {"",
                           "[core] pager = x",
                           "[user][core]pager=x",
                           "\ufeff[a]\r\nb\r\n",
                           "\xef\xbb[a]",
                           "a=b",
                           "[user]\nname=x\\\n[core]\npager=y",
                           "[user]\nname=x # \\\n[core]\npager=y",
                           "[user]\nname=x\r[core]\rpager=y",
                           "#\r[core]\npager=y",
                           "[a]\rb=c",
                           "[a]\nb\r=c",
                           "[Core.Sub]\nX=1",
                           "[a.B \"C.d\"]e",
                           "[a \"b\\\"\\\\\\c\"]d",
                           "[a \"b\" ]c",
                           "[ \"a\"]b",
                           "[]",
                           "[a.]b",
                           "[a]b=\" c \"d  e ;f",
                           "[a]b=\"c\n",
                           "[a]b=\\x",
                           "[a]b=c\\",
                           "[a]1b",
                           "[a]b c",
                           "[a]b#c",
                           "[a]\vb",
                           "[a]b=\"\" c",
                           "[a]b=c\\\r\n d",
                           "[a"})
    expect_agreement(text);
}

TEST_F(GitConfigTest, AgreesWithGitOnRandomText) {
  const std::vector<std::string> sound = {
      "[core]",   "[a \"B.c\"]", "[a.B]", "\n", "\n",       "\r\n",
      "\tKey = ", "k-1=",        "value", " ",  "\"q; #\"", "\\\n"};
  const std::vector<std::string> odd = {"[",  "]",  "\"", "\\", "\\\\", "\\\"", "\\n",    "#", ";",
                                        "\r", "\t", "=",  ".",  "\f",   "\xff", "\ufeff", "9"};
  std::mt19937 random(11);
  int accepted = 0;
  for (int round = 0; round < 600; ++round) {
    std::string text = round % 4 == 0 ? "" : "[s]\nk=";
    for (size_t parts = random() % 14; parts > 0; --parts) {
      const auto& from = random() % 4 == 0 ? odd : sound;
      text += from[random() % from.size()];
    }
    accepted += expect_agreement(text) ? 1 : 0;
  }
  EXPECT_GT(accepted, 150);
  EXPECT_LT(accepted, 550);
}

TEST_F(GitConfigTest, RejectsANulThatWouldCutAKeyShort) {
  using namespace std::string_literals;
  EXPECT_EQ(by_us("[core \"pager\0\"]\nx = y"s), std::nullopt);
}

}  // namespace
}  // namespace hermitfs
