// The rules on real folders and repositories, and what a sandbox's edits can do to them.

#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <set>
#include <sstream>
#include <thread>

#include "base/codec.h"
#include "git/excludes.h"
#include "policy/workspace_rules.h"
#include "scoped_variable.h"
#include "tree/tree_walk.h"
#include "workbench.h"

namespace hermitfs {
namespace {

class GitIgnoreTest : public testing::Test {
 protected:
  using Paths = std::set<std::string>;

  std::string shell(const std::string& script) {
    const ProgramResult done = bench_.run({"sh", "-ec", script});
    EXPECT_EQ(done.status, 0) << script << done.err;
    return done.out;
  }

  Rules load(const std::string& folder = "ws") {
    return *WorkspaceRules(bench_ / folder, false).current();
  }

  // The files that are not each side's own, but for the .gitignore files.
  Paths crossing(const Rules& rules, const std::string& folder = "ws") {
    const auto tree = *PinnedTree::pin(bench_ / folder);
    TreeWalk walk(*tree);
    EXPECT_TRUE(walk.enter({}));
    Paths found;
    while (const auto item = *walk.next()) {
      if (!rules.judge(item->path, Rules::type_of(item->attr.mode)).goes_up()) continue;
      if (item->attr.is_folder())
        std::ignore = walk.enter(item->path);
      else if (item->path.name() != kGitIgnoreName)
        found.insert(item->path.str());
    }
    return found;
  }

  // The agent must come to the same answer from the RuleSet and its own copy of the tree.
  Paths crossing(const std::string& folder = "ws") {
    WorkspaceRules source(bench_ / folder, false);
    Paths on_host = crossing(*source.current(), folder);
    const Rules sent = *Rules::compile(*decode<RuleSet>(encode(source.current()->source())));
    EXPECT_EQ(crossing(sent.bound_to(*PinnedTree::pin(bench_ / folder)), folder), on_host);
    return on_host;
  }

  void sandbox_writes(const std::string& path, const std::optional<std::string>& text) {
    const auto edit = load().begin_sandbox_edit(Workbench::rel(path));
    ASSERT_TRUE(edit) << edit.error().message;
    if (text)
      bench_.write("ws/" + path, *text);
    else
      std::filesystem::remove(bench_ / "ws" / path);
  }

  void fill(const Paths& files) {
    for (const std::string& file : files) bench_.write("ws/" + file);
  }

  std::string pick(const std::vector<std::string>& from) { return from[random_() % from.size()]; }

  Paths fill_at_random() {
    Paths files;
    for (int i = 0; i < 60; ++i) {
      std::string path;
      for (size_t depth = random_() % 4; depth > 0; --depth) path += pick({"a/", "b/", "AB/"});
      files.insert(path + pick({"aa", "ba", "a.c", "B.C", "a b", "*", "#a", "!a", "[a", "a\t"}));
    }
    fill(files);
    return files;
  }

  std::string random_patterns() {
    std::string text = pick({"", "", "\ufeff"});
    for (size_t lines = random_() % 4; lines > 0; --lines) {
      text += pick({"", "", "", "!", "!", "/", "!/"});
      for (size_t parts = 1 + random_() % 3 / 2 + random_() % 4 / 3; parts > 0; --parts)
        text += pick({"a",    "b",     "*",     "**",    "a*",    "*a", "?",   "??",
                      "*.c",  "[ab]*", "[!a]*", "[^a]a", "[a/]a", "[a", "\\*", "#a",
                      "\\#a", "\\!a",  "a\\ b", "ab",    "AB",    "a\t"}) +
                (parts > 1 ? "/" : pick({"", "", "", "/", " "}));
      text += pick({"\n", "\n", "\r\n"});
    }
    return text;
  }

  Workbench bench_;
  std::mt19937 random_{11};
  ScopedVariable home_{"HOME", bench_.root()};
  ScopedVariable config_{"XDG_CONFIG_HOME", bench_ / ".config"};
  ScopedVariable state_{"XDG_STATE_HOME", bench_ / "state"};
};

TEST_F(GitIgnoreTest, AgreesWithGitCheckIgnore) {
  const Paths files = fill_at_random();
  std::string all;
  std::string tracked;
  for (const std::string& file : files) {
    all += file + '\0';
    // A tracked file in a/ keeps that workspace a part of the repository.
    if (random_() % 8 == 0 || file == *files.lower_bound("a/")) tracked += file + '\0';
  }
  bench_.write("all", all);
  bench_.write("tracked", tracked);
  shell("git init -q ws; git -C ws update-index --add -z --stdin < tracked");

  for (int round = 0; round < 60; ++round) {
    std::string texts;
    for (const char* file : {".config/git/ignore", "ws/.git/info/exclude", "ws/.gitignore",
                             "ws/a/.gitignore", "ws/b/.gitignore", "ws/a/b/.gitignore"}) {
      const std::string text = random_patterns();
      bench_.write(file, text);
      texts += std::string(file) + ":\n" + text;
    }
    bench_.write(".gitconfig", round % 3 == 0 ? "[core]\nignoreCase" : "");
    // With the index, check-ignore takes a name such as `*` for a pattern of tracked paths.
    std::istringstream ignored(shell("git -C ws check-ignore --no-index -z --stdin < all || :"));
    Paths by_git = files;
    for (std::string file; std::getline(ignored, file, '\0');)
      if (('\0' + tracked).find('\0' + file + '\0') == std::string::npos) by_git.erase(file);
    ASSERT_EQ(crossing(), by_git) << texts;

    Paths below;
    for (const std::string& file : by_git)
      if (file.starts_with("a/")) below.insert(file.substr(2));
    ASSERT_EQ(crossing("ws/a"), below) << texts;
  }
}

TEST_F(GitIgnoreTest, EachWorkTreeHasItsOwnRules) {
  fill({"a.log", "x.key", "sub/a.log", "sub/b.tmp", "sub/c.tmp", "sub/y.key", "sub/ci/run"});
  shell(R"(cd ws; git init -q; printf '*.log\nsub/\n' > .gitignore; git add -f x.key
           git config --global user.name a; git config --global user.email a@b
           cd sub; git init -q; echo '*.tmp' > .git/info/exclude; git add -f b.tmp; git commit -qm a
           git config core.hooksPath ci; cd ..; git add -f sub 2> /dev/null; git commit -qm a
           git worktree add -q ../side; touch ../side/new ../side/mine; echo mine > ../excludes
           git config core.excludesFile '~/excludes')");
  EXPECT_EQ(crossing(), (Paths{"x.key", "sub/a.log", "sub/b.tmp", "sub/ci/run"}));
  EXPECT_EQ(crossing("side"), (Paths{"x.key", "new"}));
  EXPECT_EQ(load().judge(Workbench::rel("sub/ci/run"), Rules::EntryType::kFile).crossing,
            Crossing::kHeld);
}

TEST_F(GitIgnoreTest, AWorkspaceThatIsIgnoredWholeIsNoPartOfTheRepository) {
  fill({"a", "b"});
  shell("git init -q; echo '*' > .gitignore; echo b > ws/.gitignore");
  EXPECT_EQ(crossing(), Paths{"a"});
}

TEST_F(GitIgnoreTest, RunsNothingOfTheWorkspaces) {
  fill({"x.key"});
  shell(R"(cd ws; git init -q; git add x.key; printf '#!/bin/sh\ntouch ~/ran' > git; chmod +x git
           git config core.fsmonitor "$PWD/git")");
  const ScopedVariable path("PATH", (bench_ / "ws").string() + ":/usr/bin:/bin");
  EXPECT_EQ(crossing(), (Paths{"git", "x.key"}));
  EXPECT_FALSE(std::filesystem::exists(bench_ / "ran"));
}

TEST_F(GitIgnoreTest, MarkersAndUnusableFilesKeepAFolderHome) {
  fill({"pyvenv.cfg", "env/pyvenv.cfg", "env/lib/a", "out/CACHEDIR.TAG", "out/a", "odd/a"});
  bench_.write("ws/odd/.gitignore", "\xff\xfe");
  bench_.write("ws/env/.gitignore", "*");
  EXPECT_EQ(crossing(), Paths{"pyvenv.cfg"});
  bench_.write("ws/.hermitignore", "!/env\n!odd/a");
  EXPECT_EQ(crossing(),
            (Paths{".hermitignore", "pyvenv.cfg", "env/pyvenv.cfg", "env/lib/a", "odd/a"}));
}

TEST_F(GitIgnoreTest, NoSeriesOfSandboxEditsReleasesAFile) {
  fill_at_random();
  for (int round = 0; round < 8; ++round) {
    std::filesystem::remove_all(bench_ / "state");
    const std::vector<std::string> files{".gitignore", "a/.gitignore", "a/b/.gitignore"};
    for (const std::string& file : files) bench_.write("ws/" + file, random_patterns());
    Paths before = crossing();
    for (int edit = 0; edit < 6; ++edit) {
      sandbox_writes(pick(files),
                     random_() % 4 == 0 ? std::nullopt : std::optional(random_patterns()));
      const Paths after = crossing();
      ASSERT_TRUE(std::ranges::includes(std::exchange(before, after), after));
    }
  }
}

TEST_F(GitIgnoreTest, TheUsersEditsCountAndRatifyNothingElse) {
  fill({"a", "b", "c", "d"});
  bench_.write("ws/.gitignore", "a\nb\nc\n");
  sandbox_writes(".gitignore", "a\nb\nc\nd\n");
  EXPECT_TRUE(list_folder(bench_ / "state/hermitfs/ignore-edits").empty());
  sandbox_writes(".gitignore", "b\nc\n!c\n");
  const std::vector<std::pair<std::string, Paths>> edits{
      {"b\nc\n!c\n*.new\n", {}}, {"c\n!c\n", {"b"}},  {"c\n!c\n!a\n", {"a", "b"}},
      {"a\nb\nc\nd\n", {}},      {"b\nc\n!c\n", {}},  // as `git stash` and `git stash pop` would
      {"a\nb\nc\nd\n", {}},      {"b\nc\nd\n", {"a"}}};
  for (const auto& [text, expected] : edits) {
    bench_.write("ws/.gitignore", text);
    EXPECT_EQ(crossing(), expected) << text;
  }
}

TEST_F(GitIgnoreTest, ALineThatTheSandboxTakesBackIsForgottenUnlessItHidesAHostFile) {
  bench_.write("ws/.gitignore", "mine\n");
  WorkspaceRules mounted(bench_ / "ws", false);
  const auto edit_to = [&](const std::string& text) {
    const auto edit = mounted.current()->begin_sandbox_edit(Workbench::rel(".gitignore"));
    bench_.write("ws/.gitignore", text);
  };
  edit_to("mine\nout\n");
  edit_to("mine\n");
  EXPECT_TRUE(list_folder(bench_ / "state/hermitfs/ignore-edits").empty());

  edit_to("mine\nsecret\n");
  fill({"deep/secret"});
  for (const char* text : {"mine\n", "", "mine\n", ""}) edit_to(text);
  fill({"mine", "out"});
  EXPECT_EQ(crossing(), Paths{"out"});
}

TEST_F(GitIgnoreTest, AnEditIsRememberedFromAnyWorkspaceAndFailsClosed) {
  fill({"sub/secret", "sub/plain"});
  shell("git init -q ws; echo secret > ws/.gitignore");
  sandbox_writes(".gitignore", std::nullopt);
  EXPECT_EQ(crossing("ws/sub"), Paths{"plain"});
  shell("mv ws moved");
  EXPECT_EQ(crossing("moved"), Paths{"sub/plain"});
  shell("for f in state/hermitfs/ignore-edits/*; do echo >> $f; done");
  EXPECT_EQ(crossing(load("moved"), "moved"), Paths());
}

TEST_F(GitIgnoreTest, KeptVerdictsFollowEveryChange) {
  shell("mkdir -p ws/a/b; cd ws; git init -q; touch a/b/c");
  WorkspaceRules source(bench_ / "ws", false);
  const std::pair<const char*, bool> steps[] = {
      {":", true},
      {"echo b > a/.gitignore", false},
      {"git add -f a/b/c", true},
      {"touch a/pyvenv.cfg", false},
      {"rm a/pyvenv.cfg a/.gitignore; git rm -qf --cached a/b/c", true},
      {"echo a > .git/info/exclude", false},
      {"echo c > .git/info/exclude; git init -q a", true},
      {"rm -rf a/.git", false}};
  for (const auto& [script, crosses] : steps) {
    shell(std::string("cd ws; ") + script);
    const Rules rules = *source.current_for_reading();
    EXPECT_TRUE(rules.judge({}, Rules::EntryType::kFolder).goes_up());
    EXPECT_EQ(rules.judge(*RelPath::parse("a/b/c"), Rules::EntryType::kFile).goes_up(), crosses)
        << script;
  }
}

TEST_F(GitIgnoreTest, OnlyPathsThatGitIgnoresDependOnTheIndex) {
  using enum Rules::EntryType;
  shell("mkdir -p ws/out; cd ws; git init -q; echo out > .gitignore; touch a out/b; git add -f .");
  WorkspaceRules source(bench_ / "ws", false);
  std::this_thread::sleep_for(30ms);  // until then, the files' stamps are too new to be trusted
  const uint64_t revision = source.outer_revision();
  shell("cd ws; touch new; git add new");
  {
    shell("mkdir bin; printf '#!/bin/sh\\n: >%s/asked' \"$PWD\" >bin/git; chmod +x bin/git");
    const ScopedVariable path("PATH", bench_ / "bin");
    EXPECT_TRUE(source.current_for_reading()->crosses_untracked(*RelPath::parse("a"), kFile));
    EXPECT_TRUE(source.current_on_host()->crosses_untracked(*RelPath::parse("new"), kFile));
    EXPECT_FALSE(std::filesystem::exists(bench_ / "asked"));
  }
  const Rules rules = *source.current_for_reading();
  EXPECT_TRUE(rules.judge(*RelPath::parse("out/b"), kFile).comes_down());
  EXPECT_FALSE(rules.crosses_untracked(*RelPath::parse("out/b"), kFile));

  shell("cd ws; git rm -q --cached out/b");
  EXPECT_FALSE(source.current_for_reading()->judge(*RelPath::parse("out/b"), kFile).goes_up());
  EXPECT_EQ(source.outer_revision(), revision);
  shell("echo a > ws/.git/info/exclude");
  EXPECT_NE(source.outer_revision(), revision);
}

TEST(PatternsBelow, KeepsWhatAppliesInTheFolder) {
  const std::pair<const char*, const char*> cases[] = {
      {"# note\n*.log\r\ndist/\n!keep.log", "*.log\ndist/\n!keep.log\n"},
      {"/dist\napps/api/out\n/apps\napps/web/\n", ""},
      {"/apps/web/out/\n!apps/*/gen/a\n", "/out/\n!/gen/a\n"},
      {"**/build\napps/**/tmp\n", "/**/build\n/**/tmp\n"},
      {"**/web/x\n", "/**/web/x\n/x\n"},
      {"apps/**\n", "/**\n"}};
  for (const auto& [text, below] : cases) EXPECT_EQ(git::patterns_below(text, "apps/web/"), below);
  EXPECT_EQ(git::patterns_below("a/b\n/c/\n", ""), "/a/b\n/c/\n");
}

TEST(TrackedPaths, AShortenedListCoversThemAll) {
  std::string all;
  for (int i = 0; i < 100; ++i) all += "vendor/a/" + std::to_string(i) + '\0';
  for (const size_t limit : {2000, 20, 8, 1}) {
    const Repository repository({.tracked = shorten_tracked(all, limit)});
    EXPECT_LE(repository.record().tracked.size(), std::max<size_t>(limit, 2));
    EXPECT_TRUE(repository.tracks(Workbench::rel("vendor/a/7"), false));
    EXPECT_TRUE(repository.tracks(Workbench::rel("vendor"), true));
    EXPECT_EQ(repository.tracks(Workbench::rel("other"), false), limit == 1);
  }
}

}  // namespace
}  // namespace hermitfs
