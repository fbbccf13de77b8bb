#include "policy/mirror_view.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <cstdio>

#include "workbench.h"

namespace hermitfs {
namespace {

class MirrorViewTest : public testing::Test {
 protected:
  static constexpr auto rel = Workbench::rel;

  int open(const std::string& path, int flags) {
    return view_->open(rel(path), {.flags = flags, .mode = 0644}).code();
  }
  int create(const std::string& path) { return open(path, O_WRONLY | O_CREAT); }
  int mkdir(const std::string& path) { return view_->make(rel(path), S_IFDIR | 0755).code(); }
  int move(const std::string& from, const std::string& to, unsigned flags = 0) {
    return view_->rename(rel(from), rel(to), flags).code();
  }

  std::vector<std::string> names() {
    std::vector<std::string> found;
    const auto entries = view_->list({});
    for (const Entry& entry : *entries) found.push_back(entry.name);
    return found;
  }

  // Every way to change, replace, remove or alias the file at `path`.
  void expect_untouchable(const std::string& path) {
    bench_.write(path, "host");
    bench_.write("free", "other");
    const auto before = bench_.listing("");
    const int codes[] = {create(path),
                         open(path, O_RDWR),
                         open(path, O_RDONLY | O_TRUNC),
                         view_->change(rel(path), {.mode = 0777}).code(),
                         view_->unlink(rel(path)).code(),
                         view_->link(rel(path), rel("alias")).code(),
                         move(path, "moved"),
                         move("free", path),
                         move("free", path, RENAME_EXCHANGE)};
    for (const int code : codes) EXPECT_TRUE(code == EACCES || code == ENOENT) << path << code;
    EXPECT_EQ(bench_.listing(""), before) << path;
  }

  Workbench bench_;
  std::unique_ptr<Tree> view_ =
      std::move(*make_mirror_view(*PinnedTree::pin(bench_.root()), false));
};

TEST_F(MirrorViewTest, HidesWhatIsTheHostsOwn) {
  for (const char* path : {".env", ".git/config", ".SSH/key"}) {
    expect_untouchable(path);
    EXPECT_EQ(view_->stat(rel(path)).code(), ENOENT);
    EXPECT_EQ(open(path, O_RDONLY), ENOENT);
  }
  EXPECT_EQ(view_->list(rel(".git")).code(), ENOENT);
  EXPECT_EQ(names(), std::vector<std::string>{"free"});
}

TEST_F(MirrorViewTest, ShowsTheRestReadOnly) {
  bench_.write("bare/objects/x");
  bench_.write("bare/refs/x");
  for (const char* path : {"crabbox.yaml", ".hg/hgrc", "hooks/x", ".envrc", "bare/config"}) {
    expect_untouchable(path);
    const auto file = std::move(*view_->open(rel(path), {.flags = O_RDONLY}));
    EXPECT_EQ(*file->read(0, 10), "host");
    EXPECT_EQ(file->change({.mode = 0777}).code(), EACCES);
  }
  EXPECT_TRUE((*view_->open(rel("free"), {.flags = O_RDONLY}))->change({.mode = 0600}));
}

TEST_F(MirrorViewTest, MakesNothingThatWouldNotComeDown) {
  bench_.write("free");
  for (const char* name : {".git", ".GIT", ".env", ".hermitignore", "hooks", ".mcp.json"}) {
    EXPECT_EQ(create(name), EACCES) << name;
    EXPECT_EQ(mkdir(name), EACCES) << name;
    EXPECT_EQ(view_->symlink(rel(name), "free").code(), EACCES) << name;
    EXPECT_EQ(view_->link(rel("free"), rel(name)).code(), EACCES) << name;
  }
}

TEST_F(MirrorViewTest, RefusesTheStepThatWouldMakeARepository) {
  for (const char* name : {"a", "a/objects", "b", "c"}) ASSERT_EQ(mkdir(name), 0);
  ASSERT_EQ(create("a/HEAD"), 0);
  EXPECT_EQ(mkdir("a/refs"), EACCES);
  EXPECT_EQ(mkdir("a/REFS"), EACCES);
  EXPECT_EQ(move("b", "a/refs"), EACCES);
  EXPECT_EQ(view_->symlink(rel("a/refs"), "../c").code(), EACCES);
  EXPECT_EQ(create("a/commondir"), EACCES);
  EXPECT_EQ(view_->link(rel("a/HEAD"), rel("a/commondir")).code(), EACCES);
}

TEST_F(MirrorViewTest, JudgesAllThatAFolderCarries) {
  bench_.write(".hermitignore", "/private/key\n*.o\n");
  for (const char* path : {"private/key", "tasks/tasks.json", "app/deep/.git/config", "web/.env",
                           "up/bare/objects/x", "up/bare/refs/x", "src/a.o", "src/key", "empty/x"})
    bench_.write(path);
  EXPECT_EQ(move("private", "public"), EACCES);
  EXPECT_EQ(move("tasks", ".vscode"), EACCES);
  for (const char* folder : {"app", "web", "up"})
    EXPECT_EQ(move(folder, "other"), EACCES) << folder;
  EXPECT_EQ(move("empty", "private", RENAME_EXCHANGE), EACCES);
  EXPECT_EQ(move("src", "lib"), 0);
  EXPECT_EQ(move("empty", ".vscode"), 0);
}

TEST_F(MirrorViewTest, MakesNoLinkToOrInPlaceOfAGuardedPath) {
  for (const std::string& target :
       {std::string(".git/config"), std::string("x/../hooks"), (bench_ / ".env").string()})
    EXPECT_EQ(view_->symlink(rel("link"), target).code(), EACCES) << target;
  EXPECT_EQ(view_->symlink(rel(".vscode"), "x").code(), EACCES);
  ASSERT_EQ(mkdir("a"), 0);
  ASSERT_TRUE(view_->symlink(rel("a/link"), "hooks/x"));
  EXPECT_EQ(move("a/link", "link"), EACCES);
}

TEST_F(MirrorViewTest, FollowsTheIgnoreFileAndFailsClosed) {
  bench_.write(".env");
  bench_.write("notes");
  EXPECT_EQ(names(), std::vector<std::string>{"notes"});
  bench_.write(".hermitignore", "!.env\nnotes\n!hooks");
  EXPECT_EQ(names(), (std::vector<std::string>{".env", ".hermitignore"}));
  EXPECT_EQ(mkdir("hooks"), 0);
  bench_.write(".hermitignore", "\xff\xfe");
  EXPECT_EQ(open("notes", O_RDONLY), EACCES);
  EXPECT_TRUE(view_->stat({}));
  EXPECT_FALSE(make_mirror_view(*PinnedTree::pin(bench_.root()), false));
}

}  // namespace
}  // namespace hermitfs
