#include <gtest/gtest.h>

#include "sync/conflict_name.h"
#include "sync/reconcile.h"

namespace hermitfs::sync {
namespace {

using enum Action;

Node file_of(std::string_view content, uint16_t mode = 0644, int64_t mtime_ns = 0) {
  return {Kind::kFile, 0, mode, content.size(), mtime_ns, Digest::of(content)};
}

const Node kNothing;
const Node kA = file_of("a");
const Node kB = file_of("b");
const Node kC = file_of("c");
const Node kEmpty = file_of("");
const Node kBusy{.kind = Kind::kBusyDatabase};
const Node kTouchedA = file_of("a", 0644, 1);
const Node kFolder{.kind = Kind::kFolder, .mode = 0755};
const Node kIgnored{.kind = Kind::kLeftOut};
const Node kClosed{.kind = Kind::kUnreadable};

struct MergeCase {
  const char* name;
  Node base, host, sandbox;
  Action want;
};

TEST(SyncReconcile, NeverDiscardsAnEdit) {
  const MergeCase cases[] = {
      {"no change", kA, kA, kA, kNoChange},
      {"the same edit", kA, kB, kB, kNoChange},
      {"both delete", kA, kNothing, kNothing, kNoChange},
      {"host edit", kA, kB, kA, kPush},
      {"host delete", kA, kNothing, kA, kPush},
      {"sandbox create", kNothing, kNothing, kA, kPull},
      {"sandbox delete", kA, kA, kNothing, kPull},
      {"host edit beats delete", kA, kB, kNothing, kPush},
      {"sandbox edit beats delete", kA, kNothing, kB, kPull},
      {"host content beats a time", kA, kB, kTouchedA, kPush},
      {"sandbox content beats a time", kA, kTouchedA, kB, kPull},
      {"same content, other time", kNothing, kA, kTouchedA, kPush},
      {"host edit beats emptying", kA, kB, kEmpty, kPush},
      {"sandbox edit beats emptying", kA, kEmpty, kB, kPull},
      {"new content beats a new empty file", kNothing, kEmpty, kB, kPull},
      {"emptying alone", kA, kEmpty, kA, kPush},
      {"a transaction in the sandbox", kA, kB, kBusy, kWait},
      {"a transaction against delete", kA, kBusy, kNothing, kWait},
      {"rival edits", kA, kB, kC, kConflict},
      {"rival creates", kNothing, kB, kC, kConflict},
      {"edit against folder", kA, kB, kFolder, kConflict},
      {"unreadable on the host", kA, kClosed, kA, kWait},
      {"unreadable in the sandbox", kA, kA, kClosed, kWait},
      {"unreadable against delete", kA, kClosed, kNothing, kWait},
      {"ignored on one side", kA, kA, kIgnored, kWait},
      {"ignored on both", kA, kIgnored, kIgnored, kNoChange},
  };
  for (const MergeCase& c : cases)
    EXPECT_EQ(decide({{c.host, c.sandbox}, {{c.base, c.base}}}), c.want) << c.name;
}

TEST(SyncReconcile, WhatTheSandboxHeldFirstNeverComesDown) {
  const MergeCase cases[] = {
      {"host lacks it", kA, kNothing, kA, kNoChange}, {"edited since", kA, kNothing, kB, kNoChange},
      {"host has the same", kA, kA, kA, kNoChange},   {"host has another", kA, kB, kA, kConflict},
      {"host replaces it", kA, kB, kNothing, kPush},
  };
  for (const MergeCase& c : cases)
    EXPECT_EQ(decide({{c.host, c.sandbox}, {.nodes = {{}, c.base}, .left_alone = true}}), c.want)
        << c.name;
}

class SyncPlan : public testing::Test {
 protected:
  using Paths = std::vector<std::string>;

  void state(const char* path, const Node& base, const Node& host, const Node& sandbox) {
    const RelPath at = *RelPath::parse(path);
    sync_state_.restore(at, {{base, base}});
    sync_state_.observe(Role::kHost, at, host);
    sync_state_.observe(Role::kSandbox, at, sandbox);
  }
  static Paths paths(const std::vector<Change>& changes) {
    Paths found;
    for (const Change& change : changes) found.push_back(change.path.str());
    return found;
  }

  SyncState sync_state_;
};

TEST_F(SyncPlan, AnEditRevivesItsFolders) {
  state("d", kFolder, kFolder, kNothing);
  state("d/e", kFolder, kFolder, kNothing);
  state("d/e/edited", kA, kB, kNothing);
  state("d/other", kFolder, kFolder, kNothing);
  state("d/other/same", kA, kA, kNothing);
  const Plan plan = reconcile(sync_state_, {});
  EXPECT_EQ(paths(plan.additions.sandbox), (Paths{"d", "d/e", "d/e/edited"}));
  EXPECT_EQ(paths(removals_from_host(plan.host_removals)), (Paths{"d/other/same", "d/other"}));
}

TEST_F(SyncPlan, AFolderWithAnEditDoesNotGiveWayToAFile) {
  state("d", kFolder, kFolder, kC);
  state("d/edited", kA, kB, kNothing);
  const Plan plan = reconcile(sync_state_, {});
  ASSERT_EQ(plan.conflicts.size(), 1U);
  EXPECT_EQ(plan.conflicts[0]->first.str(), "d");
  EXPECT_TRUE(plan.additions.sandbox.empty() && plan.host_removals.empty());
}

TEST_F(SyncPlan, NothingBelowAnUnreadableFolderIsDeleted) {
  state("d", kFolder, kFolder, kClosed);
  state("d/file", kA, kA, kNothing);
  const Plan plan = reconcile(sync_state_, {});
  EXPECT_EQ(plan.waiting.size(), 1U);
  EXPECT_TRUE(plan.host_removals.empty());
}

TEST_F(SyncPlan, AFileWithoutItsFolderIsNotBelieved) {
  state("link", kNothing, kNothing, {.kind = Kind::kSymlink, .size = 1});
  state("link/file", kNothing, kNothing, kA);
  state("missing/file", kNothing, kNothing, kA);
  EXPECT_EQ(paths(reconcile(sync_state_, {}).additions.host), Paths{"link"});
}

TEST_F(SyncPlan, APartialPlanDeletesNothing) {
  state("a", kA, kNothing, kA);
  state("b", kNothing, kA, kNothing);
  state("c", kNothing, kB, kNothing);
  const Plan plan = reconcile(sync_state_, {.limit = 1});
  EXPECT_TRUE(plan.partial && plan.sandbox_removals.empty());
  EXPECT_EQ(paths(plan.additions.sandbox), Paths{"b"});
}

TEST_F(SyncPlan, RemovalsAreCutShortAtTheTop) {
  state("d", kFolder, kNothing, kFolder);
  state("d/file", kA, kNothing, kA);
  const Plan plan = reconcile(sync_state_, {.limit = 1});
  EXPECT_TRUE(plan.partial);
  EXPECT_EQ(paths(plan.sandbox_removals), Paths{"d/file"});
}

TEST_F(SyncPlan, AnEditSinceThePlanIsNotRemoved) {
  state("edited", kA, kA, kNothing);
  state("same", kA, kA, kNothing);
  const Plan plan = reconcile(sync_state_, {});
  sync_state_.observe(Role::kHost, *RelPath::parse("edited"), kB);
  EXPECT_EQ(paths(removals_from_host(plan.host_removals)), Paths{"same"});
}

TEST(SyncReconcile, AConflictNameFitsAndSplitsNoCharacter) {
  std::string name;
  while (name.size() < 254) name += "é";
  const RelPath aside = *conflict_path(*RelPath::parse("d/" + name), "20260101-120000-2");
  EXPECT_EQ(aside.name(), name.substr(0, 228) + ".conflict-20260101-120000-2");
  EXPECT_EQ(conflict_path(*RelPath::parse(name), "0123456789ab")->name().size(), 254U);
  EXPECT_TRUE(is_conflict_name(aside.name()));
  EXPECT_FALSE(is_conflict_name("merge.conflict-resolution.md"));
}

}  // namespace
}  // namespace hermitfs::sync
