// The history by itself: its store, its quota, and what it takes over from hermitfs 0.1.0.

#include "history/history.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <random>

#include "agent_thread.h"
#include "history/command_steps.h"
#include "history/migration.h"
#include "history/pull.h"
#include "history/seed_recorder.h"
#include "history/undo.h"
#include "policy/workspace_rules.h"
#include "workbench.h"

namespace hermitfs::history {
namespace {

class HistoryTest : public testing::Test {
 protected:
  using Listing = Workbench::Listing;

  HistoryTest() { reopen(); }

  void reopen(uint64_t quota = 1 << 30) {
    history_.reset();
    const auto notify = [this](const std::string& text) { told_ += text; };
    history_ = std::move(*History::open_or_create(bench_ / "history", quota, notify));
  }

  static Node file_with(const std::string& bytes) {
    return {sync::Kind::kFile, 0, 0644, bytes.size(), 0, Digest::of(bytes)};
  }

  std::string random_bytes(size_t size) {
    std::string bytes(size, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random_());
    return bytes;
  }

  Status store(const std::string& path, const std::string& bytes, const Node& claimed) {
    ContentWriter writer(history_->store(), history_->room_for(Need::kNewest));
    writer.begin(TRY(history_->label_for_next_step(Workbench::rel(path))), bytes.size());
    TRY(writer.add(bytes));
    TRY(writer.end(claimed));
    return writer.flush();
  }

  Status sandbox_writes(const std::string& path, const std::string& bytes) {
    OpenStep step;
    TRY(history_->paths().observe({{Workbench::rel(path), file_with(bytes)}},
                                  Paths::Origin::kSandbox, &step));
    TRY(history_->close(step));
    return store(path, bytes, file_with(bytes));
  }

  bool has(const std::string& path, const std::string& bytes) {
    const auto read =
        Versions(history_->store(), nullptr).read_whole(Workbench::rel(path), file_with(bytes));
    return read && *read == bytes;
  }

  uint64_t used() { return *history_->tables().used_bytes(); }

  UsualUmask umask_;
  Workbench bench_;
  std::mt19937 random_{1};
  std::string told_;
  std::unique_ptr<History> history_;
};

TEST_F(HistoryTest, AThousandOneLineStepsTakeLittle) {
  std::string text;
  for (int step = 0; step < 1000; ++step) {
    text += fmt::format("line {} says {}\n", step, random_());
    ASSERT_TRUE(sandbox_writes("notes", text));
  }
  EXPECT_EQ(*history_->steps().count(), 1000);
  EXPECT_LT(used(), 5U << 20);
}

TEST_F(HistoryTest, AnEditOfALargeFileStoresLittle) {
  const std::string first = random_bytes(6 << 20);
  const std::string second = "shifted" + first;
  ASSERT_TRUE(sandbox_writes("large", first));
  const uint64_t before = used();
  ASSERT_TRUE(sandbox_writes("large", second));
  EXPECT_LT(used() - before, 1U << 20);
  EXPECT_TRUE(has("large", first) && has("large", second));
}

TEST_F(HistoryTest, BytesThatAreNotWhatWasClaimedAreNotStored) {
  EXPECT_FALSE(store("file", "other", file_with("claim")));
  EXPECT_TRUE(history_->store().list()->empty());
}

TEST_F(HistoryTest, IntermediateVersionsGiveWayBeforeTheHostsOwnAndTheNewest) {
  reopen(2 << 20);
  const Place place = history_->set_workspace(bench_ / "host", false)->id;
  const std::string own = random_bytes(300'000);
  const RelPath path = Workbench::rel("file");
  bench_.write("host/file", own);
  ASSERT_TRUE(history_->paths().observe({{path, file_with(own)}}, Paths::Origin::kSeed, nullptr));
  ASSERT_TRUE(history_->keep(**PinnedTree::pin(bench_ / "host"), path, file_with(own), true));
  // As if a pull had deleted it, so that the history has the only copy.
  ASSERT_TRUE(history_->paths().set_base(place, path, {}));
  std::vector<std::string> versions;
  for (int i = 0; i < 12; ++i)
    ASSERT_TRUE(sandbox_writes("file", versions.emplace_back(random_bytes(300'000))));
  EXPECT_LE(used(), 2U << 20);
  EXPECT_TRUE(has("file", own) && has("file", versions.back()));
  EXPECT_FALSE(has("file", versions.front()));
  EXPECT_EQ(sandbox_writes("huge", random_bytes(3 << 20)).code(), EDQUOT);
  EXPECT_TRUE(has("file", own) && has("file", versions.back()));
}

// Which step gets the long command's last change depends on when each side looks.
TEST_F(HistoryTest, CommandsThatOverlapAreUndoneTogetherInAnyOrder) {
  CommandSteps commands(*history_);
  OpenStep step;
  uint64_t id = 0;
  const auto change = [&](const std::string& path) {
    const Node folder{.kind = sync::Kind::kFolder, .mode = 0755};
    EXPECT_TRUE(history_->paths().observe({{Workbench::rel(fmt::format("{}{}", path, id)), folder}},
                                          Paths::Origin::kSandbox, &step));
  };
  // L and S are the ends of the long and the short command, and c is a change.
  for (const std::string_view order : {"cSL", "cScL", "cLS", "cLcS", "LcS", "ScL"}) {
    id += 2;
    const int64_t first = *history_->steps().latest_number() + 1;
    ASSERT_TRUE(commands.begin(id, {"long"}, step));
    change("early");
    ASSERT_TRUE(commands.begin(id + 1, {"short"}, step));
    for (size_t index = 0; index < order.size(); ++index) {
      if (order[index] == 'c')
        change(fmt::format("late{}-", index));
      else
        ASSERT_TRUE(commands.end(id + (order[index] == 'S'), {"any"}, 0, step));
    }
    Operation operation{*history_, nullptr, nullptr, true};
    ASSERT_TRUE(undo(operation, {}));
    EXPECT_EQ(operation.step.info.detail,
              fmt::format("steps {} to {}", first, *history_->steps().latest_number()))
        << order;
  }
}

TEST_F(HistoryTest, ItIsPrivateAndCanBeMoved) {
  ASSERT_TRUE(sandbox_writes("file", "work"));
  history_.reset();
  EXPECT_EQ(std::filesystem::status(bench_ / "history").permissions(),
            std::filesystem::perms::owner_all);
  std::filesystem::rename(bench_ / "history", bench_ / "moved");
  EXPECT_TRUE(History::check(bench_ / "moved"));
  history_ = std::move(*History::open(bench_ / "moved"));
  EXPECT_TRUE(has("file", "work"));
}

// See make.sh among the fixtures for what the released program did.
class HistoryMigration : public HistoryTest {
 protected:
  void install(const char* fixture, const std::string& path) {
    std::filesystem::create_directories((bench_ / "state" / path).parent_path());
    std::filesystem::copy(Workbench::Path(HERMITFS_FIXTURES) / "released" / fixture,
                          bench_ / "state" / path, std::filesystem::copy_options::recursive);
  }

  void write_original(const std::string& folder) {
    for (const std::string name : {"edited", "deleted", "folder/grown"})
      bench_.write(folder + "/" + name, "old " + name + "\n");
    bench_.link(folder + "/link", "edited");
  }

  Status upgrade(const std::string& workspace = "") {
    return migrate(*history_, bench_ / "state", workspace,
                   [this](const std::string& text) { told_ += text; });
  }

  static Result<Rules> rules_of(const PinnedTree& tree) {
    return WorkspaceRules(tree.root_path(), false).current_on_host();
  }
};

TEST_F(HistoryMigration, UndoStepsStillGiveTheOldContentBack) {
  install("undo", "mirror/undo");
  bench_.write("host/edited", "second\n");
  bench_.write("host/folder/grown", "old folder/grown\nmore\n");
  bench_.write("host/new", "new\n");
  bench_.link("host/link", "new");
  ASSERT_TRUE(upgrade(bench_ / "host"));
  EXPECT_FALSE(std::filesystem::exists(bench_ / "state/mirror/undo"));
  ASSERT_EQ(*history_->steps().count(), 2);
  for (const char* edited : {"first\n", "old edited\n"}) {
    Operation operation{*history_, *PinnedTree::pin(bench_ / "host")};
    const Result<Undone> undone = undo(operation, {.rules_of = rules_of});
    ASSERT_TRUE(undone) << undone.error().message;
    ASSERT_TRUE(history_->close(operation.step));
    EXPECT_EQ(bench_.listing("host")["edited"], edited);
  }
  write_original("original");
  EXPECT_EQ(bench_.listing("host"), bench_.listing("original"));
  EXPECT_EQ(told_, "");
}

TEST_F(HistoryMigration, APullAfterItFindsNoFalseConflict) {
  install("seed-manifest", "seed-manifest");
  install("baseline.db", "pulls/" + Digest::of((bench_ / "copy").string()).hex() + "/baseline.db");
  write_original("copy");
  bench_.write("copy/edited", "first\n");
  ASSERT_TRUE(upgrade());
  EXPECT_EQ(seed_manifest(*history_)->size(), 5U);
  ASSERT_TRUE(sandbox_writes("edited", "second\n"));
  const PlaceRecord place = *history_->paths().add_place(bench_ / "copy", false);
  ASSERT_TRUE(migrate_pulls(*history_, bench_ / "state", place, false));

  Listing wanted = bench_.listing("copy");
  wanted["edited"] = "second\n";
  const auto copy = *PinnedTree::pin(bench_ / "copy");
  Operation operation{*history_};
  ASSERT_TRUE(pull(operation, {place, copy, *rules_of(*copy)}, {}));
  EXPECT_EQ(bench_.listing("copy"), wanted);
  EXPECT_EQ(operation.problems.take_notices().lines, std::vector<std::string>());
}

TEST_F(HistoryMigration, ADamagedManifestIsSetAside) {
  bench_.write("state/seed-manifest", "hermitfs seed manifest 1\n99\ncut");
  ASSERT_TRUE(upgrade());
  EXPECT_TRUE(seed_manifest(*history_)->empty());
  EXPECT_NE(told_.find(kUnmigratedFolder), std::string::npos);
}

}  // namespace
}  // namespace hermitfs::history
