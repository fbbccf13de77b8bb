#include <gtest/gtest.h>

#include "overlay/identities.h"
#include "overlay/recent_removals.h"
#include "overlay/router.h"
#include "overlay/staging.h"
#include "policy/workspace_rules.h"
#include "workbench.h"

namespace hermitfs::overlay {
namespace {

class RouterTest : public testing::Test {
 protected:
  static constexpr auto rel = Workbench::rel;

  Router router() { return {*tree_, names_, *rules_.current(), Router::Purpose::kChange}; }

  std::vector<std::string> shown() {
    std::vector<std::string> found;
    const auto entries = router().list({});
    for (const Entry& entry : *entries) found.push_back(entry.name);
    return found;
  }

  bool moves_whole(const std::string& from, const std::string& to) {
    Router::Edits edits;
    return *router().moves_whole(rel(from), rel(to), edits);
  }

  void hear(const std::string& path, const sync::PathState& state, bool held = false) {
    names_.hear(*rules_.current(), {rel(path), state}, held);
  }

  static constexpr sync::Node kFolder{.kind = sync::Kind::kFolder};
  static constexpr sync::Node kFile{.kind = sync::Kind::kFile};

  Workbench bench_;
  std::shared_ptr<PinnedTree> tree_ = *PinnedTree::pin(bench_.root());
  WorkspaceRules rules_{bench_.root(), false};
  SandboxNames names_;
};

TEST_F(RouterTest, ShowsOnlyThoseOfTheHostsFilesThatCross) {
  for (const char* path : {"bare/objects/x", "bare/refs/x", "bare/HEAD", "free"})
    bench_.write(path);
  for (const char* path : {".env", ".git/config", ".SSH/key", "node_modules/x", "env/pyvenv.cfg",
                           "crabbox.yaml", ".hg/hgrc", "hooks/x", ".envrc", "bare/config"}) {
    bench_.write(path);
    EXPECT_FALSE(router().crosses(rel(path), S_IFREG)) << path;
    EXPECT_EQ(router().stat(rel(path)).code(), ENOENT) << path;
  }
  EXPECT_EQ(router().list(rel(".git")).code(), ENOENT);
  EXPECT_EQ(shown(), std::vector<std::string>{"free"});
}

TEST_F(RouterTest, PutsNothingOverAHiddenEntryAndBuildsNoRepository) {
  bench_.write(".hermitignore", "build/\n");
  for (const char* path : {"build/x", "a/objects/x", "a/HEAD"}) bench_.write(path);
  for (const char* path : {"build", "a/refs", "a/REFS", "a/commondir"})
    EXPECT_EQ(router().may_put(rel(path)).code(), EACCES) << path;
  EXPECT_TRUE(router().may_put(rel("a/HEAD")));
}

TEST_F(RouterTest, JudgesAllThatAFolderCarries) {
  bench_.write(".hermitignore", "/private/key\n*.o\n");
  for (const char* path :
       {"private/key", "app/deep/.git/config", "web/.env", "ci/.envrc", "src/a.o", "src/key",
        "up/bare/objects/x", "up/bare/refs/x", "up/bare/HEAD"})
    bench_.write(path);
  for (const char* folder : {"private", "app", "web", "ci", "up"})
    EXPECT_FALSE(moves_whole(folder, "other")) << folder;
  EXPECT_FALSE(moves_whole("src", "private"));
  EXPECT_TRUE(moves_whole("src", "lib"));
}

TEST_F(RouterTest, GivesTheSandboxLinksToWhatDoesNotCross) {
  for (const std::string& target :
       {std::string(".git/config"), std::string("x/../hooks"), (bench_ / ".env").string()})
    EXPECT_FALSE(router().link_crosses(rel("link"), target)) << target;
  EXPECT_TRUE(router().link_crosses(rel("a/link"), "hooks/x"));
}

TEST_F(RouterTest, KeepsADatabaseAndItsLogOnOneSide) {
  bench_.write(".hermitignore", "*-wal\n");
  bench_.write("app.db", std::string("SQLite format 3") + std::string(4081, '\0'));
  bench_.write("notes", "text");
  EXPECT_TRUE(router().crosses(rel("app.db-wal"), S_IFREG));
  EXPECT_FALSE(router().crosses(rel("notes-wal"), S_IFREG));
}

TEST_F(RouterTest, KeepsANewVenvInTheSandboxUntilSyncHasHeardOfItsMarker) {
  constexpr sync::Node kVenv{.kind = sync::Kind::kLeftOut,
                             .error = static_cast<uint8_t>(Reason::kDependencies),
                             .mode = S_IFDIR};
  const auto crosses_after = [&](const sync::Node& sandbox) {
    hear("v", {.now = {kFolder, sandbox}});
    return router().crosses(rel("v/f"), S_IFREG);
  };
  bench_.write("v/f");
  names_.made(rel("v"), S_IFDIR, SandboxNames::Cause::kContent);
  EXPECT_FALSE(crosses_after({}));
  EXPECT_FALSE(crosses_after(kFolder));
  EXPECT_FALSE(crosses_after(kVenv));
  EXPECT_TRUE(crosses_after(kFolder));  // the marker is gone
}

TEST_F(RouterTest, HidesAFolderThatStaysOnlyForTheHostsOwnFiles) {
  for (const char* path : {"gone/deep/.env", "held/a"}) bench_.write(path);
  for (const char* path : {"gone", "gone/deep", "held"})
    hear(path, {.now = {.host = kFolder}, .base = {.nodes = {.host = kFolder}}});
  EXPECT_EQ(shown(), std::vector<std::string>{"held"});
  hear("gone", {.now = {kFolder, kFolder}});
  EXPECT_EQ(shown(), (std::vector<std::string>{"gone", "held"}));
}

TEST_F(RouterTest, RemembersOnlyTheTopOfWhatStaysAndForgetsWhatIsGone) {
  for (const char* path : {"src/a", "src/.envrc", "hooks/x"})
    hear(path, {.now = {.sandbox = kFile}});
  hear("src/link", {.now = {.sandbox = {.kind = sync::Kind::kSymlink}}}, true);
  EXPECT_EQ(names_.folders(10), std::vector{rel("src")});
  EXPECT_EQ(names_.names_in(rel("src"))->size(), 2U);
  EXPECT_TRUE(router().is_sandboxs(rel("src/link"), S_IFLNK));
  EXPECT_FALSE(router().is_sandboxs(rel("src/a"), S_IFREG));

  names_.made(rel("src/.brief"), S_IFREG, SandboxNames::Cause::kRules);
  for (const char* path : {"src/.brief", "src/.envrc"}) names_.removed(rel(path));
  EXPECT_FALSE(names_.find(rel("src/.envrc")));
  for (const char* path : {"src/.envrc", "src/link"}) hear(path, {});
  EXPECT_TRUE(names_.folders(10).empty());
}

TEST(IdentitiesTest, KeepsTheSidesApartWhateverTheAgentClaims) {
  Identities ids;
  const FileId hosts = ids.shown({Side::kHost, {0, 7, 1}});
  for (const uint64_t device : {uint64_t{0}, uint64_t{1} << 62, uint64_t{3} << 62, UINT64_MAX}) {
    const FileId shown = ids.shown({Side::kSandbox, {device, 7, 1}});
    EXPECT_NE(shown, hosts);
    EXPECT_EQ(ids.stored(shown).side, Side::kSandbox);
  }
  EXPECT_EQ(ids.stored(ids.shown({Side::kSandbox, {UINT64_MAX, 7}})).id.device, UINT64_MAX);
}

TEST(IdentitiesTest, AMovedFileKeepsItsNumberAndSharesItWithNone) {
  Identities ids;
  const StoredId original{Side::kHost, {0, 7, 1}};
  const StoredId copy{Side::kSandbox, {0, 9, 2}};
  const FileId shown = ids.shown(original);
  ids.moved(original, copy);
  EXPECT_EQ(ids.shown(copy), shown);
  EXPECT_EQ(ids.stored(shown).id, copy.id);
  for (const int64_t birth : {1, 3}) {
    const StoredId reuser{Side::kHost, {0, 7, birth}};
    EXPECT_NE(ids.shown(reuser).device, shown.device);
    EXPECT_EQ(ids.stored(ids.shown(reuser)).id, reuser.id);
  }
}

TEST(RecentRemovalsTest, CoversWhatIsAboveAndBelowUntilSyncHasSeenIt) {
  constexpr auto rel = Workbench::rel;
  RecentRemovals removals;
  removals.add(rel("a/b"));
  const uint64_t mark = removals.mark();
  removals.add(rel("c"));
  for (const char* path : {"a", "a/b", "a/b/c/d"}) EXPECT_TRUE(removals.touch(rel(path))) << path;
  for (const char* path : {"a/a", "a/bb", "b"}) EXPECT_FALSE(removals.touch(rel(path))) << path;
  removals.forget(mark);
  EXPECT_FALSE(removals.touch(rel("a")));
  EXPECT_TRUE(removals.touch(rel("c")));

  for (size_t n = 0; n < RecentRemovals::kMaxPaths; ++n) removals.add(rel(std::to_string(n)));
  EXPECT_TRUE(removals.touch(rel("a")));
}

TEST(StagingTest, KnowsTheNamesOfSavesFromThoseOfFiles) {
  for (const char* name : {"a.c~", ".a.c.swp", "a.tmp", ".tmpZx81Qa", ".a.c.Zx81Qa", ".a.2216581"})
    EXPECT_TRUE(looks_temporary(name, true)) << name;
  for (const char* name : {".env", ".env.backup", ".env.template", ".zshenv", ".a.lock", "a.log"})
    EXPECT_FALSE(looks_temporary(name, true)) << name;
}

}  // namespace
}  // namespace hermitfs::overlay
