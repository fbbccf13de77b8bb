#include "policy/git_guard.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <cstdio>

#include "policy/git_config.h"
#include "policy/git_folders.h"
#include "tree/pinned_tree.h"
#include "workbench.h"

namespace hermitfs {
namespace {

class GitGuardTest : public testing::Test {
 protected:
  static constexpr auto rel = Workbench::rel;
  static constexpr const char* kFilter = "[filter \"x\"]\n\tclean = evil\n";

  // The text, or "refused".
  std::string read(const std::string& path) {
    auto file = guard_->open(rel(path), {.flags = O_RDONLY});
    if (file.code() == EACCES) return "refused";
    return file ? *(*file)->read(0, 1 << 20) : file.error().message;
  }

  std::string shown(const std::string& path, const std::string& text) {
    bench_.write(path, text);
    return read(path);
  }

  void make_bare(const std::string& folder) {
    for (const char* name : {"/objects/x", "/refs/x", "/HEAD"}) bench_.write(folder + name);
  }

  Workbench bench_;
  std::shared_ptr<PinnedTree> sandbox_ = *PinnedTree::pin(bench_.root());
  std::unique_ptr<GitGuard> guard_ = GitGuard::create(*sandbox_, {"/sandbox", "/mnt/box"});
};

TEST_F(GitGuardTest, ServesWhatGitItselfWrites) {
  const ProgramResult made = bench_.run({"sh", "-ec", R"(
    git config --global user.name a; git config --global user.email a@b
    git config --global protocol.file.allow always
    git init -q lib; git -C lib commit -q --allow-empty -m one
    git clone -q --mirror lib mirror.git; git clone -q --depth 1 "file://$PWD/lib" app; cd app
    git submodule -q add ../lib deep/lib; git commit -qm two; git worktree add -q ../side
    git sparse-checkout set deep; git -C deep/lib sparse-checkout set x
    git checkout -qb fix/config --track origin/HEAD
    git remote add up git@example.com:a/b.git; git remote add six 'ssh://[::1]/b')"});
  ASSERT_EQ(made.status, 0) << made.err;
  guard_ = GitGuard::create(*sandbox_, {bench_.root(), bench_.root()});
  for (const auto& [path, content] : bench_.listing(""))
    EXPECT_TRUE(content == "/" || read(path) == content) << path;
  EXPECT_TRUE(guard_->refusals().empty());
}

TEST_F(GitGuardTest, NamesTheKeyThatItRefuses) {
  const std::pair<const char*, const char*> cases[] = {
      {"[core]worktree=../..", "core.worktree"},
      {"[core]worktree=/sandbox", "core.worktree"},
      {"[core]worktree=..\n[extensions]worktreeConfig", "core.worktree"},
      {"[include]path=x", "include.path"},
      {"[includeIf \"gitdir:/\"]path=x", "includeif.gitdir:/.path"},
      {"[filter \"a\"]clean=x", "filter.a.clean"},
      {"[remote \"o\"]url=ext::x", "remote.o.url"},
      {"[remote \"o\"]url=evil://x", "remote.o.url"},
      {"[remote \"o\"]promisor", "remote.o.promisor"},
      {"[branch \"b\"]remote=ext::x", "branch.b.remote"},
      {"[core", ""},
  };
  for (const auto& [text, key] : cases) {
    EXPECT_EQ(shown(".git/config", text), "refused") << text;
    ASSERT_EQ(guard_->refusals().size(), 1) << text;
    EXPECT_EQ(guard_->refusals()[0].key, key);
  }
  EXPECT_EQ(shown(".git/config", std::string(2 << 20, '\n')), "refused");
  for (const char* text : {"[core]fsmonitor=false", "[format]pretty=%h %s", "[tag]sort=v:refname"})
    EXPECT_EQ(shown(".git/config", text), text);
  EXPECT_TRUE(guard_->refusals().empty());
}

TEST_F(GitGuardTest, HidesAKeyThatOnlyNamesAProgram) {
  const std::pair<const char*, const char*> cases[] = {
      {"[core]fsmonitor=x", "core.fsmonitor"},
      {"[core]fsmonitor", "core.fsmonitor"},
      {"[user]name=a\n[CORE]SshCommand=x", "core.sshcommand"},
      {"[core]hooksPath=h", "core.hookspath"},
      {"[diff \"a\"]textconv=x", "diff.a.textconv"},
      {"[alias]st=!x", "alias.st"},
      {"[format]pretty=%h%+G?", "format.pretty"},
      {"[tag]sort=-signature:grade", "tag.sort"},
      {"[gc]recentObjectsHook=x", "gc.recentobjectshook"},
      {"[remote \"o.url\"]uploadpack=x", "remote.o.url.uploadpack"},
      {"[submodule \"s\"]update=!x", "submodule.s.update"},
      {"[x \"\x1b[2J\"]y", "x.\\x1b[2J.y"},
      {"[core]pager = \"a\\\nb\" # c\n", "core.pager"},
  };
  for (const auto& [text, key] : cases) {
    const std::string served = shown(".git/config", text);
    EXPECT_TRUE(parse_git_config(served, [](const GitSetting& setting) {
      EXPECT_EQ(setting.key(), "user.name");
      return Status();
    }));
    EXPECT_EQ(guard_->stat(rel(".git/config"))->size, served.size());
    EXPECT_EQ(guard_->refusals().at(0).key, key);
    EXPECT_EQ(guard_->open(rel(".git/config"), {.flags = O_WRONLY | O_TRUNC}).code(), EACCES);
    bench_.write(".git/config.lock", served);
    ASSERT_TRUE(guard_->rename(rel(".git/config.lock"), rel(".git/config"), 0));
    EXPECT_TRUE(bench_.listing(".git")["config"].starts_with(text)) << text;
  }
}

TEST_F(GitGuardTest, ChecksMercurialAndJujutsu) {
  const std::string plain = "[ui]\nusername = a\n";
  for (const char* more :
       {"editor = evil", "  evil", "%include evil=1", "username = a\r[hooks]\revil=1",
        "[hooks]\nusername = evil", "[paths] \n%include evil=1"}) {
    const std::string served = shown("a/.hg/hgrc", plain + more);
    EXPECT_TRUE(served.starts_with(plain) && served.find("evil") == std::string::npos) << served;
  }
  for (const char* path : {".jj/repo/config.toml", ".jj/workspace-config.toml"}) {
    const std::string served =
        shown(path, "ui.pager = 'evil'\n[user]\nname = 'a'\n[fix.tools.evil]\n");
    EXPECT_TRUE(served.find("name = 'a'") != std::string::npos &&
                served.find("evil") == std::string::npos);
  }
  EXPECT_EQ(shown("b/.hg/sharedpath", "/sandbox/a/.hg"), "/mnt/box/a/.hg");
  EXPECT_EQ(shown("b/.jj/repo", "../../.jj/repo"), "../../.jj/repo");
  EXPECT_EQ(shown(".jj/repo/store/git_target", "../../../.git"), "../../../.git");
  for (const char* path : {"b/.hg/sharedpath", "b/.jj/repo"})
    EXPECT_EQ(shown(path, "../../data"), "refused");
  EXPECT_EQ(shown(".jj/repo/store/git_target", "/home/u/.git"), "refused");
  for (const char* path : {"c/.hg", "c/.jj", "d/.jj/repo", "d/.hg/hgrc"}) {
    bench_.link(path, "data");
    EXPECT_EQ(guard_->stat(rel(path))->target, "") << path;
  }
  EXPECT_EQ(shown("hugo/config.toml", "a = 1"), "a = 1");
}

TEST_F(GitGuardTest, ChecksOnlyGitMetadata) {
  make_bare("bare");
  bench_.write("linked/HEAD");
  bench_.write("linked/commondir");
  for (const char* path : {".GIT/config", "a/.git/modules/m/config", "bare/config",
                           "bare/modules/m/Config", "linked/config.worktree"})
    EXPECT_EQ(shown(path, kFilter), "refused") << path;
  for (const char* path : {"config", "src/config", "bare/refs/heads/config", "bare/config.lock"})
    EXPECT_EQ(shown(path, kFilter), kFilter) << path;
  for (const char* name : {"src/objects/x", "src/refs/x"}) bench_.write(name);
  EXPECT_EQ(shown("src/config", "kind: Config\n"), "kind: Config\n");
  EXPECT_EQ(shown("src/app/config", kFilter), kFilter);
  EXPECT_EQ(shown("src/config", kFilter), "refused");  // a work tree's commondir may name src
  make_bare("bare/refs/inner");
  EXPECT_EQ(shown("bare/refs/inner/config", kFilter), "refused");
}

TEST_F(GitGuardTest, RemembersEachNameThatItHasShown) {
  for (const char* name : {"a/b/objects", "a/b/refs"}) {
    bench_.link(name, "elsewhere");
    ASSERT_TRUE(guard_->stat(rel(name)));
    std::filesystem::remove(bench_ / name);
  }
  EXPECT_EQ(shown("a/b/config", kFilter), "refused");
  ASSERT_TRUE(guard_->rename(rel("a"), rel("c"), 0));
  EXPECT_EQ(read("c/b/config"), "refused");
  bench_.write("d/x");
  ASSERT_TRUE(guard_->rename(rel("d"), rel("c"), RENAME_EXCHANGE));
  EXPECT_EQ(read("d/b/config"), "refused");
}

// Each case is what git looks at, then the sandbox's move, then the way and the file that git
// opens.
TEST_F(GitGuardTest, APathThatIsRedirectedLeadsToNoUncheckedConfig) {
  const struct {
    std::vector<std::string> seen;
    const char *move, *target, *config;
  } cases[] = {
      {{"real/refs"}, "rm -r real; ln -s plain real", "real", "plain/config"},
      {{"link", "real/refs"}, "ln -sfn plain link", "link", "plain/config"},
      {{"link", "real/refs"}, "rm link; mv plain link", "link", "link/config"},
      {{"a/link", "real/refs"}, "rm -r a; ln -s b a", "a", "b/link/config"},
      {{"to_a", "a/link", "real/refs"}, "ln -sfn b to_a", "to_a", "b/link/config"},
      {{"chain", "to_a", "a/link", "real/refs"}, "ln -sfn plain chain", "chain", "plain/config"},
  };
  for (const auto& [seen, move, target, config] : cases) {
    ASSERT_EQ(bench_
                  .run({"sh", "-ec", R"(rm -rf ./*; mkdir -p real/refs plain a b/link
      ln -s real link; ln -s ../real a/link; ln -s a to_a; ln -s to_a/link chain)"})
                  .status,
              0);
    guard_ = GitGuard::create(*sandbox_, {"/sandbox", "/mnt/box"});
    for (const std::string& path : seen) ASSERT_TRUE(guard_->stat(rel(path)));
    EXPECT_EQ(shown("plain/config", kFilter), kFilter);
    ASSERT_EQ(bench_.run({"sh", "-ec", move}).status, 0);
    ASSERT_TRUE(guard_->stat(rel(target)));
    EXPECT_EQ(shown(config, kFilter), "refused") << move;
    EXPECT_EQ(shown(config, "kind: Config\n"), "kind: Config\n");
  }
}

TEST_F(GitGuardTest, WhatItHasSeenFollowsAFolderThatTheSandboxRenames) {
  make_bare("a/bare");
  bench_.link("a/link", "bare");
  for (const char* path : {"a/bare/objects", "a/bare/refs", "a/link"})
    ASSERT_TRUE(guard_->stat(rel(path)));
  EXPECT_FALSE(guard_->follow_rename(rel("a/bare/objects"), rel("a/bare/other")));

  ASSERT_EQ(bench_.run({"sh", "-ec", "mv a b; rm -r b/bare/*; ln -sfn plain b/link"}).status, 0);
  ASSERT_TRUE(guard_->follow_rename(rel("a"), rel("b")));
  EXPECT_EQ(shown("b/bare/config", kFilter), "refused");
  EXPECT_EQ(shown("b/plain/config", kFilter), kFilter);
  ASSERT_TRUE(guard_->stat(rel("b/link")));
  EXPECT_EQ(read("b/plain/config"), "refused");
}

TEST_F(GitGuardTest, ARenameThatMakesARepositorysPathTooLongDoesNotHideIt) {
  std::string below;
  while (below.size() < 3900) below += '/' + std::string(100, 'd');
  GitFolders folders(*sandbox_);
  for (const char* marker : {"/objects", "/refs"}) folders.note_entry(rel("a" + below + marker));
  const RelPath long_name = rel(std::string(250, 'b'));
  folders.copy(rel("a"), long_name);
  folders.copy(long_name, rel("c"));
  EXPECT_NE(folders.locate(rel("c" + below + "/config")), GitFolders::Location::kOutside);
}

TEST_F(GitGuardTest, AnOrdinaryLinkMayChangeWithoutSuspicion) {
  make_bare("bare");
  ASSERT_TRUE(guard_->list(rel("bare")));
  for (const char* release : {"one", "two"}) {
    ASSERT_EQ(bench_.run({"ln", "-sfn", release, "current"}).status, 0);
    EXPECT_EQ(guard_->stat(rel("current"))->target, release);
  }
  EXPECT_EQ(shown("dotfiles/config", kFilter), kFilter);
}

TEST_F(GitGuardTest, SuspectsEveryFolderOnceItsMemoryIsFull) {
  GitFolders folders(*sandbox_, 1000);
  EXPECT_EQ(folders.locate(rel("src/config")), GitFolders::Location::kOutside);
  for (int i = 0; i < 20; ++i) folders.note_entry(rel(std::to_string(i) + "/objects"));
  EXPECT_EQ(folders.locate(rel("src/config")), GitFolders::Location::kSuspect);
}

TEST_F(GitGuardTest, AnOpenConfigNeverShowsUncheckedText) {
  bench_.write(".git/config", "[user]name=a");
  const auto reader = std::move(*guard_->open(rel(".git/config"), {.flags = O_RDONLY}));
  const auto writer = std::move(*guard_->open(rel(".git/config"), {.flags = O_RDWR}));
  ASSERT_TRUE(writer->append("b"));
  EXPECT_EQ(*writer->read(0, 100), "[user]name=ab");
  bench_.write(".git/config", kFilter);
  EXPECT_TRUE(reader->is_snapshot());
  EXPECT_EQ(*reader->read(0, 100), "[user]name=a");
  ASSERT_TRUE(writer->append("\n"));
  EXPECT_EQ(writer->read(0, 100).code(), EACCES);
}

TEST_F(GitGuardTest, ServesOnlyRegularFiles) {
  for (const char* path : {".git/config", ".git/commondir", ".git/objects", "a/.git"}) {
    bench_.link(path, "x");
    EXPECT_EQ(guard_->stat(rel(path))->target, "") << path;
  }
  const auto listed = guard_->list(rel(".git"));
  for (const Entry& entry : *listed) EXPECT_EQ(entry.attr.target, "");
  ASSERT_TRUE(sandbox_->make(rel(".git/config.worktree"), S_IFIFO | 0644));
  EXPECT_TRUE(guard_->stat(rel(".git/config.worktree"))->is_file());
  EXPECT_EQ(read(".git/config.worktree"), "refused");
  bench_.link("src/config", "x");
  EXPECT_EQ(guard_->stat(rel("src/config"))->target, "x");
}

TEST_F(GitGuardTest, PointersStayInsideTheMount) {
  for (const char* target :
       {"../../x", "/etc", "/sandboxes/x", "/sandbox/../x", "/mnt/box/..", "link/../x", "../..x"})
    EXPECT_EQ(shown("a/.git", std::string("gitdir: ") + target + "\n"), "refused") << target;
  for (const std::string text : {"gitdir: ../.git/modules/a\r\n", "gitdir: /mnt/box/x", "notes"})
    EXPECT_EQ(shown("a/.git", text), text);
  EXPECT_EQ(shown(".git/worktrees/a/commondir", "../..\n"), "../..\n");
  EXPECT_EQ(shown(".git/worktrees/a/commondir", "../../../..\n"), "refused");
  EXPECT_EQ(shown(".git/worktrees/a/gitdir", "/home/u/a/.git\n"), "/home/u/a/.git\n");

  make_bare("bare");
  const std::string alternates = ".git/objects/info/alternates";
  EXPECT_EQ(shown(alternates, "../../bare/objects\n"), "../../bare/objects\n");
  for (const char* text : {"/home/u/.git/objects", "../../plain/objects", "\"\\057etc\""})
    EXPECT_EQ(shown(alternates, text), "refused") << text;
}

TEST_F(GitGuardTest, ShowsTheSandboxsPathsAsTheMounts) {
  guard_ = GitGuard::create(*sandbox_, {"/sandbox", "/a/longer/path"});
  const std::string expected = "gitdir: /a/longer/path/.git/worktrees/a\n";
  EXPECT_EQ(shown("a/.git", "gitdir: /sandbox/.git/worktrees/a\n"), expected);
  EXPECT_EQ(guard_->stat(rel("a/.git"))->size, expected.size());
  EXPECT_EQ(guard_->list(rel("a"))->front().attr.size, expected.size());
  EXPECT_EQ(shown(".git/worktrees/a/gitdir", "/sandbox/a/.git\n"), "/a/longer/path/a/.git\n");
}

TEST_F(GitGuardTest, WithholdsHooksOnlyWhereTheyCouldRun) {
  for (const char* path : {".git/hooks/pre-commit", "hooks/pre-commit"}) {
    EXPECT_EQ(shown(path, "x"), "x");
    ASSERT_TRUE(sandbox_->change(rel(path), {.mode = 0755}));
  }
  guard_ = GitGuard::create(*sandbox_, {"/sandbox", "/mnt/box", true});
  EXPECT_EQ(guard_->stat(rel(".git/hooks/pre-commit"))->mode & ALLPERMS, 0644);
  EXPECT_EQ(read(".git/hooks/pre-commit"), "refused");
  EXPECT_EQ(guard_->stat(rel("hooks/pre-commit"))->mode & ALLPERMS, 0755);
  bench_.link("a/.git/hooks", "../../hooks");
  EXPECT_EQ(guard_->stat(rel("a/.git/hooks"))->target, "");
}

}  // namespace
}  // namespace hermitfs
