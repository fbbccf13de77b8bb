#include "remotefs/package_plan.h"

#include <map>

#include "workbench.h"

namespace hermitfs {
namespace {

// A sandbox that answers each step's requests at once. A file's text that starts with "->" makes it
// a symlink.
class PackagePlanTest : public testing::Test {
 protected:
  static constexpr auto rel = Workbench::rel;

  void list(const RelPath& folder) {
    for (const auto& [name, text] : files_) {
      RelPath entry = rel(name);
      if (!folder.contains(entry)) continue;
      const bool is_leaf = entry.parent() == folder;
      while (entry.parent() != folder) entry = entry.parent();
      Attr attr{.id = {0, std::hash<RelPath>()(entry), 1}, .mode = S_IFDIR, .links = 1};
      if (is_leaf) {
        attr.mode = text.starts_with("->") ? S_IFLNK : S_IFREG;
        attr.size = text.size();
        if (attr.is_symlink()) attr.target = text.substr(2);
      }
      inodes_.set_entry(*inodes_.resolve(folder), entry.name(), attr);
    }
    inodes_.mark_listed(*inodes_.resolve(folder), true);
  }

  // Reads the package's manifest and a script, and returns all that the plan then fetches.
  std::set<std::string> load(const std::string& package) {
    EXPECT_FALSE(plan_.note_read(rel(package + "/package.json")));
    EXPECT_TRUE(plan_.note_read(rel(package + "/index.js")));
    std::set<std::string> fetched;
    while (plan_.has_work()) {
      const PackagePlan::Step step = plan_.next(inodes_, blocks_);
      for (const auto& [path, attr] : step.files) {
        EXPECT_TRUE(fetched.insert(path.str()).second);
        bytes_ += attr.size;
        if (path.name() == "package.json") blocks_.put(attr.id, {}, 0, files_.at(path.str()));
      }
      for (const RelPath& folder : step.unlisted) list(folder);
    }
    return fetched;
  }

  std::map<std::string, std::string> files_;
  InodeTable inodes_{{.mode = S_IFDIR}};
  BlockCache blocks_;
  PackagePlan plan_;
  uint64_t bytes_ = 0;
};

TEST_F(PackagePlanTest, TakesTheScriptsOfWhatNodeWouldResolve) {
  const std::map<std::string, std::string> wanted = {
      {"node_modules/a/package.json",
       R"({"dependencies": {"b": "1", "@s/c": "1", "d": "1", "gone": "1"}})"},
      {"node_modules/a/index.js", "a"},
      {"node_modules/a/lib/more.js", "a"},
      {"node_modules/a/node_modules/b/package.json", R"({"dependencies": {"a": "1"}})"},
      {"node_modules/a/node_modules/b/index.js", "b"},
      {"node_modules/@s/c/package.json", "not JSON"},
      {"node_modules/@s/c/data.json", "c"},
      {"node_modules/.pnpm/d@1/node_modules/d/index.js", "d"}};
  files_ = {{"node_modules/a/README.md", "-"},
            {"node_modules/a/test/a.js", "-"},
            {"node_modules/b/index.js", "-"},
            {"node_modules/d", "->.pnpm/d@1/node_modules/d"},
            {"node_modules/other/index.js", "-"}};
  std::set<std::string> names;
  for (const auto& file : wanted) names.insert(files_.insert(file).first->first);
  EXPECT_EQ(load("node_modules/a"), names);
}

TEST_F(PackagePlanTest, OneFileOrManifestsAloneStartNothing) {
  for (const char* path : {"node_modules/a/index.js", "node_modules/a/package.json",
                           "node_modules/b/package.json", "package.json", "index.js"})
    EXPECT_FALSE(plan_.note_read(rel(path))) << path;
}

TEST_F(PackagePlanTest, AManifestCannotLeadOutOfThePackagesOrPastTheBudget) {
  std::string names = R"("../secret": "", "/etc": "", "link": "", "": "")";
  for (int i = 0; i < 100; ++i) {
    names += ", \"p" + std::to_string(i) + "\": 1";
    files_["node_modules/p" + std::to_string(i) + "/index.js"] = std::string(100'000, 'x');
  }
  files_["node_modules/a/package.json"] = "{\"dependencies\": {" + names + "}}";
  files_["node_modules/link"] = "->../secret";
  files_["secret/index.js"] = "-";
  EXPECT_FALSE(load("node_modules/a").contains("secret/index.js"));
  EXPECT_GT(bytes_, 3U << 20);
  EXPECT_LT(bytes_, 5U << 20);
}

}  // namespace
}  // namespace hermitfs
