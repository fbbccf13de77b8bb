#include "base/codec.h"

#include <gtest/gtest.h>

#include <set>

#include "base/text.h"

namespace hermitfs {
namespace {

struct Leaf {
  int64_t number = 7;
  std::optional<std::string> text;
  HERMITFS_FIELDS(number, text)
  bool operator==(const Leaf&) const = default;
};

struct Branch {
  RelPath path;
  std::vector<Leaf> leaves;
  HERMITFS_FIELDS(path, leaves)
  bool operator==(const Branch&) const = default;
};

struct TextOnly {
  std::string text;
  HERMITFS_FIELDS(text)
};

TEST(Codec, RoundTrips) {
  const Branch branch{*RelPath::parse("a/\xff\n"),
                      {{INT64_MIN, ""}, {0, std::nullopt}, {-1, std::string(1, '\0')}}};
  EXPECT_EQ(*decode<Branch>(encode(branch)), branch);
}

TEST(Codec, SkipsFieldsAddedLater) {
  EXPECT_EQ(decode<TextOnly>(encode(Branch{*RelPath::parse("a"), {Leaf{}}}))->text, "a");
}

TEST(Codec, RefusesAPathThatCouldEscape) {
  for (const char* path : {"..", "a/../b", "/etc", "a//b", "a/", "."})
    EXPECT_FALSE(decode<Branch>(encode(TextOnly{path}))) << path;
}

TEST(Codec, RefusesDamageAndExcess) {
  const std::string whole = encode(TextOnly{"hello"});
  EXPECT_EQ(decode<TextOnly>(whole.substr(0, 4)).code(), EPROTO);
  EXPECT_EQ(decode<Leaf>(whole).code(), EPROTO);
  EXPECT_EQ(decode<Branch>(encode(Branch{{}, std::vector<Leaf>(kMaxRecordItems + 1)})).code(),
            EPROTO);
}

TEST(RelPath, SortsAFolderDirectlyBeforeItsContents) {
  std::set<RelPath> paths;
  for (const char* text : {"a.b", "a/z", "a", "a b", "", "a/b/c"})
    paths.insert(*RelPath::parse(text));
  std::string order;
  for (const RelPath& path : paths) order += path.str() + ";";
  EXPECT_EQ(order, ";a;a/b/c;a/z;a b;a.b;");
}

TEST(Printable, KeepsTextAndEscapesTheRest) {
  EXPECT_EQ(printable("caf\u00e9 \x1b[2J\n\xff\xc2\x9b"), "caf\u00e9 \\x1b[2J\\x0a\\xff\\xc2\\x9b");
}

TEST(Printable, KeepsTheErrorOfTheCallBefore) {
  errno = ENOSPC;
  const std::string name = printable("\xff");
  EXPECT_EQ(os_error(name).code, ENOSPC);
}

}  // namespace
}  // namespace hermitfs
