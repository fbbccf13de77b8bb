#include "policy/symlink_rule.h"

#include <array>
#include <random>

#include "workbench.h"

namespace hermitfs {
namespace {

TEST(SymlinkRule, ShowsOnlyTargetsThatStayInside) {
  const struct {
    const char* link;
    const char* target;
    const char* shown;
  } cases[] = {
      {"a", "b", "b"},
      {"a", "./b//c/", "./b//c/"},
      {"node_modules/.bin/x", "../pkg/x", "../pkg/x"},
      {"d/e/a", "./.././..", "./.././.."},
      {"d/a", "/sandbox/d/b", "b"},
      {"d/e/a", "/sandbox//f/g", "../../f/g"},
      {"a", "/sandbox", "."},
      {"a", "..", nullptr},
      {"d/a", "../../sandbox/b", nullptr},
      {"d/a", "b/../c", nullptr},
      {"a", "/etc/passwd", nullptr},
      {"a", "/sandbox2/b", nullptr},
      {"a", "/sandbox/../etc", nullptr},
      {"a", "", nullptr},
  };
  for (const auto& c : cases)
    EXPECT_EQ(contained_target(Workbench::rel(c.link), c.target, "/sandbox"),
              c.shown == nullptr ? std::nullopt : std::optional<std::string>(c.shown))
        << c.link << " -> " << c.target;
}

TEST(SymlinkRule, NoChainOfShownLinksLeadsOut) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  const auto any = [&](const auto& choices) { return choices[random() % choices.size()]; };
  const std::array<std::string, 3> folders = {"", "d/", "d/d/"};
  const std::array<std::string, 7> steps = {"..", "..", ".", "d", "a", "b", "c"};
  int followed = 0;
  for (int round = 0; round < 60; ++round) {
    const Workbench bench;
    bench.write("root/d/d/file");
    std::vector<std::string> links;
    for (const std::string& folder : folders) {
      for (const char* name : {"a", "b", "c"}) {
        std::string target = random() % 5 == 0 ? "/sandbox/" + any(steps) : any(steps);
        while (random() % 2 == 0) target += "/" + any(steps);
        const auto shown = contained_target(Workbench::rel(folder + name), target, "/sandbox");
        if (shown) bench.link(links.emplace_back("root/" + folder + name), *shown);
      }
    }
    for (const std::string& link : links) {
      std::error_code dangling;
      const std::string real = std::filesystem::canonical(bench / link, dangling);
      if (dangling) continue;
      ++followed;
      EXPECT_TRUE(real.starts_with((bench / "root").string())) << real;
    }
  }
  EXPECT_GT(followed, 50);
}

}  // namespace
}  // namespace hermitfs
