#include "policy/rules.h"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <sstream>

#include "base/codec.h"
#include "policy/workspace_rules.h"
#include "workbench.h"

namespace hermitfs {
namespace {

class RulesTest : public testing::Test {
 protected:
  using enum Crossing;
  using Cases = std::vector<std::pair<std::string, Crossing>>;

  static Rules with(std::string ignore_text) { return *Rules::compile({std::move(ignore_text)}); }

  // A path that ends in "/" is a folder, and one that ends in "@" a symlink.
  static Verdict judge(const Rules& rules, std::string path) {
    const auto kind = path.ends_with('/')   ? Rules::EntryType::kFolder
                      : path.ends_with('@') ? Rules::EntryType::kSymlink
                                            : Rules::EntryType::kFile;
    if (kind != Rules::EntryType::kFile) path.pop_back();
    return rules.judge(Workbench::rel(path), kind);
  }

  static void expect(const Rules& rules, const Cases& cases) {
    for (const auto& [path, crossing] : cases)
      EXPECT_EQ(judge(rules, path).crossing, crossing) << path;
  }

  static void expect_all(const Rules& rules, Crossing crossing,
                         const std::vector<std::string>& paths) {
    for (const auto& path : paths) expect(rules, {{path, crossing}});
  }

  Rules load(const std::string& folder = "") {
    return *WorkspaceRules(folder.empty() ? bench_.root() : bench_ / folder, false).current();
  }

  Workbench bench_;
};

TEST_F(RulesTest, Defaults) {
  expect_all(
      {}, kExcluded,
      {".git/", ".git", "a/b/.git/config", ".GIT/x", ".env", "a/.Env", ".env.local",
       ".env.example.bak", ".ssh/id", "a/.aws/", ".netrc", ".git-credentials", ".\u017fsh/"});
  expect_all({}, kProtected,
             {".jj/repo", "a/.hg/hgrc", ".hermitignore", ".HermitIgnore", "crabbox.yaml",
              "a/.crabbox.yaml"});
  expect_all({}, kHeld,
             {"hooks/",
              "HOOKS/a/b",
              "hoo\u212as/x",
              "git-hooks/x",
              ".github/x",
              ".environment",
              ".GitIgnore",
              ".gitignore@",
              ".gitignore/",
              "a/mise.toml",
              "lefthook.yml",
              "a.code-workspace",
              ".vscode/",
              ".cache/x",
              ".vscode/tasks.json",
              ".VSCode/Tasks.JSON",
              ".mcp.json",
              ".claude/settings.json",
              ".claude/settings.local.json",
              ".openclaw/x",
              ".vscode@",
              "a/.claude@"});
  expect_all({}, kFree,
             {"/", "a", ".gitignore", "a/.editorconfig", ".env.example", ".env.local.sample",
              ".env.template", "src/hooks/x", "tasks.json", "id_rsa.pub", "example.env",
              "locales/en/auth.json", "src/credentials/x", ".gitignore.conflict-20260101-120000"});
  expect_all({}, kExcluded,
             {".envrc", "prod.env", "a/tls.KEY", "id_ed25519", ".kube/config",
              ".config/gh/hosts.yml", ".codex/auth.json", "a/node_modules/x", "env/pyvenv.cfg"});
}

TEST_F(RulesTest, TheHomesClutterStaysOnlyWhereTheRootIsTheHome) {
  const Rules rules = *Rules::compile({.ignore_text = "!.npm", .root_is_home = true});
  expect_all(rules, kExcluded,
             {".cache/pip/x", ".bash_history", ".python_history", ".local/state/x"});
  expect_all(rules, kFree, {"history", ".npm/x"});
  expect_all(rules, kHeld, {"a/.cache/x", ".local/bin/x"});
}

TEST_F(RulesTest, NegationLiftsOnlyWhatCanBeLifted) {
  expect(with("!*"), {{".env", kFree},
                      {"hooks/x", kFree},
                      {".git/config", kExcluded},
                      {".hg/hgrc", kProtected},
                      {".hermitignore", kProtected},
                      {"crabbox.yaml", kProtected}});
  expect(with("!/.env\n!*.sh"), {{".env", kFree}, {"a/.env", kExcluded}, {"hooks/a.sh", kHeld}});
  expect(with("!hooks/"),
         {{"hooks/a", kFree}, {"hooks/.env", kExcluded}, {"hooks/.mcp.json", kHeld}});
  expect(with("!/.vscode/settings.json\n!.ssh/config"), {{".vscode/", kFree},
                                                         {".vscode@", kHeld},
                                                         {".vscode/settings.json", kFree},
                                                         {".vscode/launch.json", kHeld},
                                                         {".ssh/config", kFree},
                                                         {".ssh/id", kExcluded}});
  expect(with("!/node_modules"), {{"node_modules/.bin/x", kFree},
                                  {"node_modules/a/node_modules/b", kFree},
                                  {"node_modules/.env", kExcluded}});
  EXPECT_TRUE(with("!/.git").wants_git_history());
  EXPECT_FALSE(with("!*").wants_git_history());
  expect(with("!.env\n.env"), {{".env", kExcluded}});
}

TEST_F(RulesTest, ReadsAFileAsPeopleSaveIt) {
  for (const char* text :
       {"\ufeffbuild/\r\n\r\n# note\r\n*.LOG  \r\n!keep.log", "build/\r*.log\t\r!keep.log\r",
        "\n\nbuild/\n   \n\ufeff*.log\n!keep.log\n"})
    expect(with(text),
           {{"build/a", kExcluded}, {"build", kFree}, {"a.Log", kExcluded}, {"keep.log", kFree}});
  EXPECT_EQ(judge(with("a\r\n\r\nb\r\n"), "b").line, 3);
}

TEST_F(RulesTest, RefusesWhatItCannotRead) {
  const auto problem = [](std::string text) { return Rules::compile({text}).error().message; };
  EXPECT_NE(problem({"\xff\xfe"
                     "a\0",
                     4})
                .find("UTF-8"),
            std::string::npos);
  EXPECT_NE(problem("a\n" + std::string(9000, 'b')).find("line 2"), std::string::npos);
  EXPECT_NE(problem(std::string(2 << 20, '\n')).find("1 MiB"), std::string::npos);
}

// A matcher that backtracks would take longer than the universe has lasted.
TEST_F(RulesTest, PatternsDoNotBlowUp) {
  std::string stars, folders, deep;
  for (int i = 0; i < 60; ++i) stars += "*a", folders += "**/a/", deep += "a/a/a/a/";
  expect(with(stars + "*b*\n" + folders + "b/*"),
         {{std::string(255, 'a'), kFree}, {deep + "c", kFree}, {deep + "b/c", kExcluded}});
}

TEST_F(RulesTest, TheLineThatIsNamedAllowsThePath) {
  for (const std::string path : {".env", "a b/.ssh/key", "hooks/x", "[a]*?\\/.envrc", "x/b.log",
                                 "#a/.env", "\xff\n/.env", "é/.env", "\n\ufb06/.env", ".env.x "}) {
    const LeftOut left = explain(Workbench::rel(path), judge(with("*.log"), path));
    EXPECT_TRUE(left.path.contains(Workbench::rel(path)));
    expect(with("*.log\n" + left.allow), {{path, kFree}, {"other/.env", kExcluded}});
  }
  EXPECT_EQ(explain(Workbench::rel("a/.ssh/key"), judge({}, "a/.ssh/key")).text(),
            "a/.ssh: it may hold secrets (to allow it, add to .hermitignore: !a/.ssh)");
  EXPECT_EQ(explain(Workbench::rel(".hg"), judge({}, ".hg")).allow, "");
}

TEST_F(RulesTest, GitMetadataIsKnownByShape) {
  const auto is_git = [](std::initializer_list<const char*> names) {
    GitShape shape;
    for (const char* name : names) shape.add_name(name);
    return shape.is_git();
  };
  EXPECT_TRUE(is_git({"Objects", "x", "REFS", "HEAD"}));
  EXPECT_FALSE(is_git({"objects", "refs", "config"}));
  EXPECT_TRUE(is_git({"HEAD", "commondir"}));
  EXPECT_FALSE(is_git({"HEAD", "refs", "config"}));

  const auto bare = [](const RelPath& folder) { return folder.str() == "a/bare"; };
  const RelPath path = Workbench::rel("a/bare/hooks/x");
  const Verdict verdict = with("!*").judge(path, Rules::EntryType::kFile, bare);
  EXPECT_EQ(verdict.crossing, kProtected);
  EXPECT_EQ(explain(path, verdict).path.str(), "a/bare");
}

TEST_F(RulesTest, ALinkIsNoFreerThanItsTarget) {
  const auto link = [](const char* ignore, const char* target) {
    return with(ignore).judge_link(Workbench::rel("a/link"), target).crossing;
  };
  EXPECT_EQ(link("", "../src/x"), kFree);
  EXPECT_EQ(link("", ".."), kFree);
  EXPECT_EQ(link("", "../hooks/./x"), kHeld);
  EXPECT_EQ(link("", "../.env"), kHeld);
  EXPECT_EQ(link("!a/link", "../.env"), kFree);
  EXPECT_EQ(link("!a/link", "../.git/config"), kProtected);
  EXPECT_EQ(link("!*", "../.hermitignore"), kProtected);
  EXPECT_EQ(link("", "../../x"), kProtected);
}

TEST_F(RulesTest, TravelsAsARecord) {
  const RuleSet source{"*.o", {Workbench::rel("ci/hooks")}, {Workbench::rel("shared")}, true};
  expect(*Rules::compile(*decode<RuleSet>(encode(source))), {{"a.o", kExcluded},
                                                             {"CI/hooks/x", kHeld},
                                                             {"ci@", kHeld},
                                                             {"ci/", kFree},
                                                             {"shared", kProtected},
                                                             {".cache/", kExcluded}});
}

TEST_F(RulesTest, IgnoresWhatGitIgnores) {
  std::mt19937 random(7);
  const auto pick = [&](const std::vector<std::string>& from) {
    return from[random() % from.size()];
  };
  std::set<std::string> files;
  for (int i = 0; i < 150; ++i) {
    std::string path;
    for (size_t depth = random() % 4; depth > 0; --depth) path += pick({"a/", "b/", "ab/", "d.c/"});
    files.insert(path + pick({"aa", "ba", "a.c", "B.C", "a b", "*", "#a", "!a", "a.c.o"}));
  }
  for (const auto& file : files) bench_.write(file);
  ASSERT_EQ(bench_.run({"git", "init", "-q"}).status, 0);

  for (int round = 0; round < 150; ++round) {
    std::string text;
    for (size_t lines = 1 + random() % 4; lines > 0; --lines) {
      text += pick({"", "", "", "!", "/", "!/"});
      for (size_t parts = 1 + random() % 3; parts > 0; --parts)
        text += pick({"a",    "b",    "*",     "**",           "a*",    "*a",      "?",
                      "??",   "*.c",  "*.c*",  "[ab]*",        "[!a]*", "[a-c].c", "\\*",
                      "\\#a", "\\!a", "a\\ b", "[[:upper:]]*", "AA",    "d.c"}) +
                (parts > 1 ? "/" : pick({"", "", "/", " "}));
      text += '\n';
    }
    bench_.write(".git/patterns", text);
    std::istringstream kept(
        bench_.run({"git", "-c", "core.ignorecase=true", "ls-files", "-zo", "-X", ".git/patterns"})
            .out);
    std::set<std::string> by_git, by_us;
    for (std::string file; std::getline(kept, file, '\0');) by_git.insert(file);
    const Rules rules = with(text);
    for (const auto& file : files)
      if (judge(rules, file).goes_up()) by_us.insert(file);
    ASSERT_EQ(by_us, by_git) << text;
  }
}

TEST_F(RulesTest, HoldsTheRepositorysHooksWhereverTheyAre) {
  bench_.write(".git/config", "[core]\n\thooksPath = ./web/.husky/_/\n[include]\npath=../team.cfg");
  bench_.write("team.cfg", "[core]\nhookspath=" + (bench_ / "ci").string());
  bench_.link(".git/hooks/pre-commit", "../../scripts/lint");
  expect(load(), {{"web/.husky/_/pre-push", kHeld},
                  {"web/.husky/pre-push", kHeld},
                  {"ci/x", kHeld},
                  {"scripts/lint", kHeld},
                  {"scripts/other", kFree},
                  {"team.cfg", kProtected}});
  expect(load("web"), {{".husky/pre-push", kHeld}, {"ci/x", kFree}});
}

TEST_F(RulesTest, FindsTheConfigOfALinkedWorkTree) {
  bench_.write("main/.git/config", "[core]\nhooksPath = .");
  bench_.write("main/.git/worktrees/side/commondir", "../..\n");
  bench_.write("side/.git", "gitdir: ../main/.git/worktrees/side\n");
  expect(load("side"), {{"pre-commit", kHeld}, {"README", kFree}});
}

TEST_F(RulesTest, GuardsWhatTheIgnoreFileLinksTo) {
  bench_.link(".hermitignore", ".gitignore");
  EXPECT_EQ(WorkspaceRules(bench_.root(), false).current().code(), ENOENT);
  bench_.write(".gitignore", "*.o");
  expect(load(), {{"a.o", kExcluded}, {".gitignore", kProtected}});
}

TEST_F(RulesTest, FollowsEveryEdit) {
  WorkspaceRules rules(bench_.root(), false);
  expect(*rules.current(), {{"a", kFree}});
  for (const std::string name : {"a", "b", "a"}) {
    bench_.write(".hermitignore", name);
    expect(*rules.current_for_reading(), {{name, kExcluded}, {name == "a" ? "b" : "a", kFree}});
  }
  bench_.write(".git/config", "[core]\nhooksPath=ci");
  expect(*rules.current(), {{"ci/x", kHeld}});
}

}  // namespace
}  // namespace hermitfs
