// What the host makes of the refs that a sandbox reports, honestly or not.

#include <gtest/gtest.h>

#include <random>

#include "agent/git_refs.h"
#include "git/pkt_line.h"
#include "workbench.h"

namespace hermitfs::git {
namespace {

using namespace std::string_literals;

const Id kSomeId(40, 'a');
const Id kOtherId(40, 'b');

TEST(GitParsers, TheAgentAndUploadPackReportTheSameTips) {
  for (const std::string format : {"sha1", "sha256"}) {
    const Workbench bench;
    const ProgramResult git = bench.run({"sh", "-ec", R"(
      git init -q -b main --object-format=$0 .
      git config user.name N; git config user.email n@example.org
      git commit -q --allow-empty -m one
      git tag -a -m v1 v1; git branch topic/packed; git update-ref refs/notes/other HEAD
      git pack-refs --all
      git commit -q --allow-empty -m two
      git upload-pack --stateless-rpc --advertise-refs .; git symbolic-ref HEAD)",
                                         format});
    ASSERT_EQ(git.status, 0) << git.err;
    const Result<Advertisement> advertised = parse_advertisement(git.out);
    ASSERT_TRUE(advertised);
    const Tips& tips = advertised->tips;
    EXPECT_EQ(advertised->object_format, format);
    EXPECT_EQ(tips.branch, "refs/heads/main");
    EXPECT_EQ(tips.id_of("HEAD") + '\n', bench.run({"git", "rev-parse", "HEAD"}).out);
    EXPECT_EQ(tips.packed_refs(), bench.run({"git", "show-ref", "--heads", "--tags"}).out);
    EXPECT_TRUE(Tips::checked(read_git_refs(bench.root())) == tips);
  }
}

TEST(GitParsers, MalformedRefsAreLeftOut) {
  GitRefs refs{.branch = "refs/heads/../../config"};
  for (const std::string& name :
       {"refs/heads/../x"s, "refs/heads/a\n" + kOtherId + " refs/heads/b", "refs/heads/a.lock"s,
        "refs/heads/.a"s, "refs/heads/a\0b"s, "refs/heads/\x1b[2J"s, "refs/heads/"s,
        "refs/heads/a@{1}"s, "refs/tags/v1^{}"s, "refs/replace/" + kOtherId, "--upload-pack=x"s,
        "refs/heads/" + std::string(2000, 'x'), ""s})
    refs.refs.push_back({name, kSomeId});
  for (const Id& id : {"--all"s, kSomeId + 'a', Id(40, 'A'), Id(39, 'a') + '\n', ""s})
    refs.refs.push_back({"refs/heads/main", id});
  EXPECT_TRUE(Tips::checked(refs) == Tips());
}

TEST(GitParsers, HeadIsItsBranchWhateverTheSandboxSays) {
  GitRefs refs{.branch = "refs/heads/main", .refs = {{"HEAD", kOtherId}}};
  EXPECT_EQ(Tips::checked(refs).id_of("HEAD"), "");
  refs.refs.push_back({"refs/heads/main", kSomeId});
  EXPECT_EQ(Tips::checked(refs).id_of("HEAD"), kSomeId);
  refs.branch = "refs/tags/main";
  EXPECT_EQ(Tips::checked(refs).head_file(), kOtherId + '\n');
}

TEST(GitParsers, AnAdvertisementMustBeWhole) {
  const std::string lines = pkt_line(kSomeId + " refs/heads/main\0ofs-delta"s) +
                            pkt_line("shallow " + kOtherId) + pkt_line("shallow --all") + "0000";
  const Result<Advertisement> whole = parse_advertisement(lines);
  ASSERT_TRUE(whole);
  EXPECT_EQ(whole->shallow, Ids{kOtherId});
  EXPECT_EQ(whole->tips.all_ids(), Ids{kSomeId});
  for (size_t size = 0; size < lines.size(); ++size)
    EXPECT_EQ(parse_advertisement(lines.substr(0, size)).code(), EPROTO) << size;
  for (const char* length : {"0001", "0004", "ffff", "-005", "0x09", " 009"})
    EXPECT_EQ(parse_advertisement(length + lines).code(), EPROTO) << length;

  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string damaged = lines + "refs/heads/main\n";
    damaged[random() % damaged.size()] = static_cast<char>(random());
    const Advertisement parsed = parse_advertisement(damaged).value_or({});
    for (const auto& [name, id] : parsed.tips.ids) EXPECT_TRUE(is_ref_name(name) && is_id(id));
    for (const Id& id : parsed.shallow) EXPECT_TRUE(is_id(id));
  }
}

TEST(GitParsers, ARewrittenCommitLosesItsSignatureAlone) {
  const Commit commit{.rest =
                          "author A\ngpgsig first\n second\nencoding x\n\ngpgsig in the text\n"};
  EXPECT_EQ(commit.rewritten(kSomeId, {kOtherId}),
            "tree " + kSomeId + "\nparent " + kOtherId +
                "\nauthor A\nencoding x\n\ngpgsig in the text\n");
}

}  // namespace
}  // namespace hermitfs::git
